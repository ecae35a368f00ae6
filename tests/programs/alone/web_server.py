"""FastAPI runs each plain function in a thread of its own. The server asks itself once."""

import socket
import threading

import fastapi
import pools
import uvicorn

app = fastapi.FastAPI()
app.get("/")(lambda: pools.counts("torch"))
server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
with socket.create_server(("127.0.0.1", 0)) as listener:
    threading.Thread(target=server.run, args=([listener],)).start()
    with socket.create_connection(listener.getsockname()) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        print(client.makefile().readlines()[-1])
    server.should_exit = True
