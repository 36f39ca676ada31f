#!/bin/sh
# Makes FOLDER/python, an Arm Python that runs under qemu-user and imports this checkout.
# Usage: install.sh HOST_PYTHON FOLDER, from the checkout's root, on Debian 12. It needs no root.
set -eu
host_python=$1
rm -rf "$2"
mkdir -p "$2/apt/lists/partial" "$2/apt/archives/partial"
folder=$(realpath "$2")

# Debian's arm64 packages are only unpacked. Their lists stay apart from the system's.
touch "$folder/apt/status"
arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root \
        -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
}
arm_apt update
arm_apt install --download-only --no-install-recommends python3.11 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$folder/root"
done
rm -r "$folder/apt"

# qemu looks for files under this root first. PyTorch crashes on the host's /proc/cpuinfo, so it gets one
# that describes a core with no known name.
mkdir -p "$folder/root/proc" "$folder/root/sys/devices/system/cpu/cpu0/regs/identification"
echo 0x00000000000f0510 > "$folder/root/sys/devices/system/cpu/cpu0/regs/identification/midr_el1"
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd atomics fphp asimdhp asimddp\n' "$core"
    printf 'CPU implementer\t: 0x00\nCPU architecture: 8\nCPU variant\t: 0x0\n'
    printf 'CPU part\t: 0x051\nCPU revision\t: 0\n\n'
done > "$folder/root/proc/cpuinfo"

"$host_python" -P -m pip install --quiet --target "$folder/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_25_aarch64 \
    --platform manylinux_2_18_aarch64 --platform manylinux2014_aarch64 --no-compile \
    torch==2.13.0 pytest pytest-xdist .

# The host's compiler writes the same Arm code, and many times faster than an emulated one.
rm -r "$folder/packages/wave_dsl" "$folder/packages/iree/compiler"
ln -s "$(realpath wave)" "$folder/packages/wave_dsl"
ln -s "$("$host_python" -P -c 'import iree; print(*iree.__path__)')/compiler" "$folder/packages/iree/compiler"

# With -0, this script is sys.executable, so the tests' subprocesses are emulated too.
cat > "$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/packages"
exec qemu-aarch64 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
