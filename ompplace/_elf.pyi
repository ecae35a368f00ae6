class Elf:
    path: str
    identity: tuple[int, int, int]
    interpreter: str | None
    soname: str | None
    needed: list[str]
    rpath: str | None
    runpath: str | None
    version_needs: dict[str, list[str]]
    versions: list[str]
    mentions_openmp: bool
    def symbols(self, defined: bool) -> set[tuple[str, str | None]]: ...
    def slots(self) -> list[tuple[str, int]]: ...

def read_elf(path: str) -> Elf | None: ...
def scan_record(record: bytes) -> tuple[list[str], set[str]]: ...
