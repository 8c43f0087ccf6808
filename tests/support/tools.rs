//! Finds the real programs that tests need.
//!
//! If a program is missing, a function reports the test as skipped and returns `None`. Call these functions before
//! entering the sandbox, whose output is hidden when the test passes.

use std::path::PathBuf;

use super::sandbox::cannot_run;

/// Debian's interpreter. It finds Debian's Python packages, and any user may run it.
pub const PYTHON: &str = "/usr/bin/python3";

pub fn cache() -> PathBuf {
    std::env::var_os("SHMWARDEN_TEST_CACHE").map_or("/var/cache/shmwarden-tests".into(), PathBuf::from)
}

/// A program on the path, or at the absolute path given.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    skip_if_missing(name, std::env::split_paths(&path).map(|folder| folder.join(name)).find(|path| path.is_file()))
}

/// [`PYTHON`], if `module` is installed.
pub fn python_with(module: &str) -> Option<PathBuf> {
    let check = format!("import importlib.util as u; exit(not u.find_spec('{module}'))");
    let has_module =
        std::process::Command::new(PYTHON).args(["-c", &check]).status().is_ok_and(|status| status.success());
    skip_if_missing(module, has_module.then(|| PYTHON.into()))
}

/// A Python with a current PyTorch from conda, or else Debian's Python with Debian's PyTorch.
pub fn torch() -> Option<PathBuf> {
    conda_python("torch-current").or_else(|| python_with("torch"))
}

/// A Python with PyTorch 1.10, whose file names have no random part.
pub fn torch_1_10() -> Option<PathBuf> {
    skip_if_missing("PyTorch 1.10", conda_python("torch-1.10"))
}

/// The prefix of MPICH 5 from conda.
pub fn mpich() -> Option<PathBuf> {
    skip_if_missing("MPICH 5", Some(cache().join("mpich")).filter(|prefix| prefix.join("bin/mpiexec").is_file()))
}

fn conda_python(name: &str) -> Option<PathBuf> {
    Some(cache().join(name).join("bin/python")).filter(|path| path.is_file())
}

fn skip_if_missing(name: &str, path: Option<PathBuf>) -> Option<PathBuf> {
    if path.is_none() {
        cannot_run(&format!("{name} is not installed; tests/run installs it"));
    }
    path
}
