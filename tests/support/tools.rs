//! Real programs that tests need. Each function gives `None`, and says so, when one is missing.
//! Call them before entering the sandbox, so that the notice is seen.

use std::path::PathBuf;

use super::sandbox::cannot_run;

/// Debian's interpreter, which has its packages and which any user may run.
pub const PYTHON: &str = "/usr/bin/python3";

pub fn cache() -> PathBuf {
    std::env::var_os("SHMWARDEN_TEST_CACHE").map_or("/var/cache/shmwarden-tests".into(), PathBuf::from)
}

/// A program on the path, or at the absolute path given.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    found(name, std::env::split_paths(&path).map(|folder| folder.join(name)).find(|path| path.is_file()))
}

/// [`PYTHON`], if it has `module`.
pub fn python_with(module: &str) -> Option<PathBuf> {
    let check = format!("import importlib.util as u; exit(not u.find_spec('{module}'))");
    let has_it = std::process::Command::new(PYTHON).args(["-c", &check]).status().is_ok_and(|status| status.success());
    found(module, has_it.then(|| PYTHON.into()))
}

/// A Python with a current PyTorch or, failing that, with Debian's.
pub fn torch() -> Option<PathBuf> {
    environment("torch-current").or_else(|| python_with("torch"))
}

/// A Python with PyTorch 1.10, whose names have no random part.
pub fn torch_1_10() -> Option<PathBuf> {
    found("PyTorch 1.10", environment("torch-1.10"))
}

fn environment(name: &str) -> Option<PathBuf> {
    Some(cache().join(name).join("bin/python")).filter(|path| path.is_file())
}

fn found(name: &str, path: Option<PathBuf>) -> Option<PathBuf> {
    if path.is_none() {
        cannot_run(&format!("{name} is not installed; tests/run installs it"));
    }
    path
}
