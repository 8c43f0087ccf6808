//! Compiles the library that `run --rescue` preloads, for the target. The binary embeds it.

use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "src/run/rescue/preload.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (object, library) = (folder.join("preload.o"), folder.join("preload.so"));
    // Zig's wrapper prints an error when `cc` probes it, though it compiles the library.
    let compiler = cc::Build::new().cargo_warnings(false).opt_level(2).debug(false).pic(true).get_compiler();
    // These would add symbols that musl or an older glibc lacks.
    let portable = ["-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fno-sanitize=all", "-fno-lto"];
    run(compiler.to_command().args(portable).args(["-c", SOURCE, "-o"]).arg(&object));
    // Linking against the C library would tie each symbol to this machine's version of it.
    run(compiler.to_command().args(["-shared", "-nostdlib", "-s", "-o"]).args([library, object]));
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}
