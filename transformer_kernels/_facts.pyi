compiler: str
cuda_architectures: str
cpu_isas: list[str]
cpu_vendor: str
cpu_has_amx: bool
