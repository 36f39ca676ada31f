"""The loads that deal out a matrix, and shared memory that several dtypes use in turn."""

import pytest
import torch

from wave_dsl.errors import WaveError

SHARED = ["@tile = addrspace(3) global [1024 x i8] undef"]
FILL = """
%source = getelementptr [16 x i8], ptr %x, i32 %thread
%own = getelementptr [16 x i8], ptr addrspace(3) @tile, i32 %thread
%row = load <8 x i16>, ptr %source, align 16
store <8 x i16> %row, ptr addrspace(3) %own, align 16
"""
X = torch.arange(512, dtype=torch.int16)


def ldmatrix(pointer, count=1, form=""):
    type = "i32" if count == 1 else "{" + ", ".join(["i32"] * count) + "}"
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{form}.b16.p3"
    lines = [f"%m = call {type} @{name}(ptr addrspace(3) {pointer})"]
    for i in range(count):
        lines += [
            f"%r{i} = extractvalue {type} %m, {i}" if count > 1 else "%r0 = freeze i32 %m",
            f"%to{i} = getelementptr [32 x i32], ptr %y, i32 {i}, i32 %thread",
            f"store i32 %r{i}, ptr %to{i}",
        ]
    return "\n".join(lines)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("form", ["", ".trans"])
def test_ldmatrix(run_llvm, count, form):
    """Lanes that name no row may hold any address."""
    rows = f"%i = sub i32 {8 * count - 1}, %thread\n"
    rows += "%p = getelementptr [16 x i8], ptr addrspace(3) @tile, i32 %i\n"
    y = torch.zeros(count, 8, 8, dtype=torch.int16)
    run_llvm(FILL + rows + ldmatrix("%p", count, form), X, y, 32, definitions=SHARED)
    matrices = X.view(-1, 8)[: 8 * count].flip(0).view(count, 8, 8)
    assert torch.equal(y, matrices.mT if form else matrices)


@pytest.mark.parametrize(
    ("pointer", "message"),
    [
        ("%p = getelementptr i8, ptr addrspace(3) %own, i32 8", "misaligned read"),
        ("%p = getelementptr i8, ptr addrspace(3) %own, i32 1024", "out-of-bounds read"),
        ("%p = getelementptr i8, ptr addrspace(3) @tile, i32 0", "a race"),
        ("%p = addrspacecast ptr %x to ptr addrspace(3)", "needs shared memory"),
        (
            "%p = freeze ptr %own\n%c = icmp ult i32 %thread, 8\n"
            "br i1 %c, label %a, label %b\nb:\nret void\na:",
            "only 8 of the 32 lanes",
        ),
    ],
)
def test_faults_of_ldmatrix(run_llvm, pointer, message):
    with pytest.raises(WaveError, match=message):
        run_llvm(f"{FILL}{pointer}\n{ldmatrix('%p')}", X, torch.zeros(64), 64, definitions=SHARED)


def test_the_transposing_read_of_gfx950(run_llvm):
    body = """
    %p = getelementptr [8 x i8], ptr addrspace(3) @tile, i32 %thread
    %column = call <4 x i16> @llvm.amdgcn.ds.read.tr16.b64.v4i16(ptr addrspace(3) %p)
    %to = getelementptr [8 x i8], ptr %y, i32 %thread
    store <4 x i16> %column, ptr %to
    """
    y = run_llvm(FILL + body, X, torch.zeros(4, 16, 4, dtype=torch.int16), 64, wave=64, definitions=SHARED)
    assert torch.equal(y, X[:256].view(4, 4, 16).mT)


def test_an_address_in_shared_memory_fits_in_32_bits(run_llvm):
    body = "%bits = ptrtoint ptr addrspace(3) %own to i32\n%p = inttoptr i32 %bits to ptr addrspace(3)\n"
    y = run_llvm(FILL + body + ldmatrix("%p"), X, torch.zeros_like(X[:64]), 32, definitions=SHARED)
    assert torch.equal(y, X[:64])


@pytest.mark.parametrize("architecture", ["gfx942", "sm_80"])
def test_dtypes_share_one_allocation(kernel, architecture):
    pool, floats, halves = (
        f"memref<{shape}, #gpu.address_space<workgroup>>" for shape in ("512xi8", "128xf32", "256xi16")
    )
    body = f"""
    %pool = memref.alloc() : {pool}
    %floats = memref.view %pool[%zero][] : {pool} to {floats}
    %halves = memref.view %pool[%zero][] : {pool} to {halves}
    %value = memref.load %x[%id] : memref<?xf32>
    memref.store %value, %floats[%thread] : {floats}
    BARRIER
    %half = memref.load %halves[%thread] : {halves}
    memref.store %half, %y[%id] : memref<?xi16>
    """
    x, y = torch.randn(128), torch.zeros(128, dtype=torch.int16)
    kernel(architecture, body.replace("BARRIER", "gpu.barrier"), 128, y="i16")(x, y)
    assert torch.equal(y, x.view(torch.int16)[:128])
    with pytest.raises(WaveError, match="a race"):
        kernel(architecture, body.replace("BARRIER", ""), 128, y="i16")(x, y)
