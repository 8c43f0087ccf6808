//! Fuzz tests for the project's own parsers.
//!
//! Each test named `fuzz_…` passes [`check`] a few samples and a property that must hold for any input. `cargo
//! test` tries seeded mutations of the samples. `tests/tools/fuzz` runs the same tests under libFuzzer.

#[cfg(fuzzing)]
mod libfuzzer;
mod targets;

/// Few enough for every `cargo test`. Longer searches belong to libFuzzer.
const ROUNDS: usize = 1500;
/// Byte sequences that often break parsers.
const TRICKY_BYTES: [&[u8]; 14] = [
    b"\n",
    b"\r",
    b"\0",
    b" ",
    b"/..",
    b"\xff",
    b"\\",
    b"\x1b[",
    b"-1",
    b"0",
    b"4294967296",
    b"18446744073709551615",
    b"1e999",
    "\u{e9}".as_bytes(),
];

pub fn check(samples: &[impl AsRef<[u8]>], mut property: impl FnMut(&[u8])) {
    let samples = Vec::from_iter(samples.iter().map(AsRef::as_ref));
    samples.iter().for_each(|sample| property(sample));
    #[cfg(fuzzing)]
    libfuzzer::run(&samples, &mut property);
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..ROUNDS {
        let input = mutated(&samples, &mut random);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| property(&input)));
        assert!(result.is_ok(), "for the input b\"{}\"", input.escape_ascii());
    }
}

/// A random sample, with one to four short ranges replaced.
fn mutated(samples: &[&[u8]], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut input = random.choice(samples).unwrap().to_vec();
    for _ in 0..random.usize(1..5) {
        let start = random.usize(..=input.len());
        let end = input.len().min(start + random.choice([0, 1, 1, 4, 40]).unwrap());
        let other = random.choice(samples).unwrap();
        let replacement = match random.u8(..4) {
            0 => &[random.u8(..)][..],
            1 => random.choice(TRICKY_BYTES).unwrap(),
            2 => &other[random.usize(..=other.len())..],
            _ => b"",
        };
        input.splice(start..end, replacement.iter().copied());
    }
    input
}
