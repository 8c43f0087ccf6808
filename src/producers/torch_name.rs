//! Parses the names of PyTorch's segments.

use crate::model::Pid;

/// Up to PyTorch 1.9 the second number is random. A random number is almost never below this, so a smaller one is
/// taken to be a counter.
const MAX_COUNTER: u64 = 5_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TorchName {
    /// The creator's pid in its own PID namespace.
    pub maker: Pid,
    /// How many segments the process had created before. Names include this from PyTorch 1.10.
    pub counter: Option<u64>,
    /// The name has no random part, as in 1.10, so the next process with the same pid chooses it again.
    pub recurs: bool,
}

impl TorchName {
    pub fn parse(name: &[u8]) -> Option<Self> {
        let numbers = str::from_utf8(name.strip_prefix(b"torch_")?).ok()?;
        let mut numbers = numbers.split('_').map(|number| number.parse::<u64>().ok());
        let (maker, second) = (numbers.next()??.try_into().ok()?, numbers.next()??);
        let (counter, recurs) = match (numbers.next(), numbers.next()) {
            (None, _) if second < MAX_COUNTER => (Some(second), true),
            (None, _) => (None, false),
            (Some(third), None) => (Some(third?), false),
            _ => return None,
        };
        Some(Self { maker, counter, recurs })
    }
}

/// Whether a library generated `name`. Such a name cannot be a typo, and is passed on only after its file is created.
pub fn is_generated(name: &str) -> bool {
    let random = |prefix, length| name.strip_prefix(prefix).is_some_and(|rest| rest.len() == length);
    TorchName::parse(name.as_bytes()).is_some()
        || random("psm_", 8) && name[4..].bytes().all(|byte| byte.is_ascii_hexdigit())
        || random("nccl-", 6)
        || random("mp-", 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_its_form() {
        let parts = |name: &str| TorchName::parse(name.as_bytes()).map(|name| (name.maker, name.counter, name.recurs));
        assert_eq!(parts("torch_18693_1954506624"), Some((18693, None, false)));
        assert_eq!(parts("torch_43891_16"), Some((43891, Some(16), true)));
        assert_eq!(parts("torch_3_2736277857_17"), Some((3, Some(17), false)));
        for name in ["torch_3", "torch_3_x", "torch_3_4_x", "torch_3_4_5_6", "torch_99999999999_1", "torch_model.pt"] {
            assert_eq!(parts(name), None, "{name}");
        }
    }
}
