//! Tests that every known message is recognised, however it is printed, and that healthy lines are not.

use super::*;

fn scan(text: &str) -> Log {
    let mut scanner = LogScanner::default();
    scanner.feed(text.as_bytes());
    scanner.log()
}

fn ids(log: &Log) -> Vec<&'static str> {
    log.matches.iter().map(|found| found.message.id.as_str()).collect()
}

/// Each line of `example` is a separate example, unless it starts indented: then all lines are one example.
fn examples(message: &Message) -> Vec<&str> {
    if message.example.starts_with(' ') { vec![&message.example] } else { message.example.lines().collect() }
}

#[test]
fn every_example_is_its_own_entry() {
    let mut wrong = Vec::new();
    for message in table() {
        message.text.iter().for_each(|pattern| assert!(pattern.anchored().captures_len() > 0));
        for example in examples(message) {
            let log = scan(example);
            let first = log.matches.iter().min_by_key(|found| found.role);
            if !log.hints.contains(message.id.as_str()) && first.is_none_or(|first| first.message.id != message.id) {
                wrong.push(format!("{}: {:?} in {example}", message.id, ids(&log)));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The id, size and counter of the most important match. A diagnosis depends on these.
fn first_match(text: &str) -> Vec<(&'static str, Option<u64>, Option<u64>)> {
    let log = scan(text);
    let first = log.matches.iter().min_by_key(|found| found.role);
    first.map(|first| (first.message.id.as_str(), first.bytes, first.counter)).into_iter().collect()
}

fn wrap_anywhere(text: &str, width: usize) -> String {
    let pieces = text.lines().flat_map(|line| line.as_bytes().chunks(width));
    pieces.map(|piece| format!("{}\n", str::from_utf8(piece).unwrap())).collect()
}

fn wrap_at_spaces(text: &str, width: usize) -> String {
    let mut wrapped = String::new();
    for line in text.lines() {
        let mut length = 0;
        for word in line.split_whitespace() {
            if length > 0 && length + word.len() > width {
                wrapped.push('\n');
                length = 0;
            }
            wrapped.extend([word, " "]);
            length += word.len() + 1;
        }
        wrapped.push('\n');
    }
    wrapped
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

const PREFIXES: [&str; 16] = [
    "[rank3]: ",
    "[default0]:",
    " 12: ",
    "[1,0]<stderr>:",
    "10.0.0.7: ",
    "gpu-node12: ",
    "trainer-1  | ",
    "\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m ",
    "(EngineCore_DP0 pid=77) ERROR 01-31 09:30:01 [core.py:708] ",
    "2025-01-31T09:30:01.123456789Z stderr F ",
    "2025-01-31 09:30:01,123 - ERROR - ",
    "[2025-01-31, 09:30:01 UTC] {pod_manager.py:472} INFO - [base] ",
    "Jan 31 09:30:01 node1 python[812]: ",
    "E0131 09:30:01.123000 812 torch/api.py:869] ",
    "E   ",
    "> ",
];

#[test]
fn no_way_of_printing_an_example_changes_its_meaning() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut wrong = Vec::new();
    for example in table().iter().filter(|message| message.role != Role::Hint).flat_map(examples) {
        let expected = first_match(example);
        let mut forms = vec![
            each_line(example, |line| format!("{line}\r")),
            each_line(example, |line| format!("\x1b[0;31m{}\x1b[0m\0", line.replace(": ", "\x1b[0m: \x1b[1m"))),
            each_line(&wrap_at_spaces(example, 60), |line| format!("│ {line:62} │")),
            each_line(example, |line| line.replace('<', "&lt;").replace('>', "&gt;").replace('\'', "’")),
            each_line(example, |line| {
                let json = serde_json::to_string(&format!("{line}\n")).unwrap().replace('<', "\\u003c");
                format!("{{\"log\":{json},\"stream\":\"stderr\",\"time\":\"2025-01-31T09:30:01.1Z\"}}")
            }),
        ];
        for _ in 0..8 {
            let (width, prefix) = (random.usize(40..100), random.choice(PREFIXES).unwrap());
            let wrapped = if random.bool() { wrap_anywhere(example, width) } else { wrap_at_spaces(example, width) };
            forms.push(each_line(&wrapped, |line| format!("{prefix}{line}")));
            forms.push(each_line(&wrapped, |line| format!("[rank0]: {line}\n[rank1]: step 7, loss 0.25")));
            forms.push(wrapped);
        }
        let differs = forms.into_iter().find(|form| first_match(form) != expected);
        wrong.extend(differs.map(|form| format!("{:?}, not {expected:?}, for\n{form}", first_match(&form))));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn an_error_is_found_once_wherever_chunks_and_batches_end() {
    let mut random = fastrand::Rng::with_seed(3);
    let error =
        "unable to open shared memory object\n</torch_7_1234567_1019> in read-write mode: Too many\nopen files (24)\n";
    for _ in 0..40 {
        let filler = "step 1, loss 0.25, rate 0.001, elapsed 12.5 s, 51 samples a sec\n";
        let lines = random.usize(345..390);
        let text = [&filler.repeat(lines), &" x".repeat(random.usize(..32)), "\n", error, &filler.repeat(50)].concat();
        let mut scanner = LogScanner::default();
        text.as_bytes().chunks(random.usize(1..3000)).for_each(|chunk| scanner.feed(chunk));
        let log = scanner.log();
        assert_eq!(ids(&log), ["torch-open-emfile"]);
        assert_eq!(log.matches[0].line, lines as u64 + 2);
        assert_eq!(log.matches[0].names, ["torch_7_1234567_1019"]);
    }
}

#[test]
fn an_error_is_seen_before_its_line_ends_and_in_a_line_without_end() {
    let mut scanner = LogScanner::default();
    scanner.feed("=".repeat(100_000).as_bytes());
    assert!(!scanner.log().has_error());
    scanner.feed(b"RuntimeError: received 0 items of ancdata");
    assert!(scanner.log().has_error());
    assert_eq!(scanner.log().matches[0].quote, "... received 0 items of ancdata");
}

#[test]
fn a_run_of_one_errno_is_not_read_as_one_message() {
    assert!(scan(&"Too many open files\n".repeat(100)).matches[0].times >= 25);
}

#[test]
fn code_that_a_traceback_shows_is_not_an_error() {
    let frames = r#"
    raise RuntimeError("Pin memory thread exited unexpectedly")
   1345     raise RuntimeError(
   1346         "Too many open files. Communication with the"
   1347         " workers is no longer possible. Please increase the"
   1376 # `torch.multiprocessing`) raises a `RuntimeError: received 0 items of ancdata`
---> 12     if "CUDA out of memory" in str(error):
│ ❱ 1343 │   │   │   │   if e.errno == errno.EMFILE:                                │
"#;
    assert_eq!(ids(&scan(frames)), [""; 0]);
    assert_eq!(ids(&scan("   12  RuntimeError: received 0 items of ancdata")), ["ancdata"]);
}

#[test]
fn healthy_lines_are_not_errors() {
    for line in [
        "exit code 1370, exit code 13, signal 70",
        "there is no memory problem; an item file was written",
        "\"OOMKilled\": false,",
        "NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct",
        "using /dev/shm for the cache\nls: cannot access '/data/cache': No such file or directory",
        "Could not load dynamic library 'libcudart.so.11.0'; dlerror: cannot open shared object file: No such file or directory",
        "killed 3 idle workers\n2 were killed",
        "mkdir: cannot create directory '/opt/logs': Permission denied",
        "rm: cannot remove '/dev/shm/torch_1_2_3': Operation not permitted",
        "/bin/ls: cannot access '/dev/shm/cache':\nNo such file or directory",
        "du: cannot read directory '/dev/shm/alice': Permission denied",
        "find: ‘/dev/shm/alice’: Permission denied",
        "cat: '/dev/shm/torch_*': No such file or directory",
        "test_handles[Too many open files] PASSED",
        "pcieport 0000:00:01.0: PCIe Bus Error: severity=Corrected",
        "D-Bus error: no session",
    ] {
        assert_eq!(ids(&scan(line)), [""; 0], "{line}");
    }
}

#[test]
fn fuzz_logs() {
    let samples = Vec::from_iter(table().iter().map(|message| message.example.as_str()).chain(PREFIXES));
    let found = |log: &Log| {
        Vec::from_iter(log.matches.iter().map(|found| (&found.message.id, found.line, found.quote.clone())))
    };
    crate::fuzz::check(&samples, |input| {
        let (mut whole, mut in_pieces) = (LogScanner::default(), LogScanner::default());
        whole.feed(input);
        input.chunks(7).for_each(|piece| in_pieces.feed(piece));
        assert_eq!(found(&whole.log()), found(&in_pieces.log()));

        let log = read_log(input).0;
        // Names go into commands that people paste.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte);
        assert!(log.names().iter().all(|name| name.bytes().all(is_plain)));
        for finding in crate::diagnosis::diagnose(&log, &Default::default()).findings {
            assert!(!finding.summary.is_empty() && !finding.evidence.is_empty());
        }
    });
}
