"""The backends that train and decode with Triton kernels. Nothing else imports Triton."""

ALIGNMENT = 16  # of a GEMM's dimensions; for unaligned ones, cuBLAS picks kernels that are several times slower
SMALLEST_DOT = 16  # the minimum of each dimension of a `tl.dot`


def launch(warps: int) -> dict[str, int]:
    """The kernels' loops are too short to gain from pipelining. Triton's default for fusion varies by version."""
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
