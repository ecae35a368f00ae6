/* Lets today's compiler's code run on a libgomp from before GCC 4.9. */
void GOMP_parallel_start(void (*body)(void *), void *data, unsigned threads);
void GOMP_parallel_end(void);

__attribute__((visibility("hidden"))) void GOMP_parallel(void (*body)(void *), void *data, unsigned threads)
{
    GOMP_parallel_start(body, data, threads);
    body(data);
    GOMP_parallel_end();
}
