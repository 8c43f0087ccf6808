//! Runs a property under libFuzzer, which `tests/tools/fuzz` links in.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;

type Property<'a> = &'a mut dyn FnMut(&[u8]);

thread_local! {
    static PROPERTY: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) };
}

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        try_input: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// A panic cannot unwind out of this function. The process aborts, and libFuzzer saves the input.
extern "C" fn try_input(data: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes `length` bytes, on the thread of `run`, whose property outlives the call.
    unsafe { (*PROPERTY.get().cast::<Property>())(std::slice::from_raw_parts(data, length)) };
    0
}

/// Ends the process when the time is up.
pub fn run(samples: &[&[u8]], mut property: Property) {
    let corpus = PathBuf::from(std::env::var_os("FUZZ_CORPUS").unwrap());
    for (index, sample) in samples.iter().enumerate() {
        std::fs::write(corpus.join(format!("sample-{index}")), sample).unwrap();
    }
    let flags = std::env::var("FUZZ_FLAGS").unwrap();
    let words = ["fuzz", corpus.to_str().unwrap()].into_iter().chain(flags.split(' '));
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    PROPERTY.set((&raw mut property).cast());
    // SAFETY: these are the count and the strings of a valid argv, which outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), try_input) };
}
