//! `run` under a real cgroup memory limit, with a real OOM kill.

use serde_json::Value;

use crate::guest::Guest;

#[test]
#[ignore = "boots a guest"]
fn in_a_guest_an_oom_kill_is_distinguished_from_any_other_kill() {
    let printed = Guest::with_shmwarden().run("tests/run_command/memory_guest.sh");
    println!("{printed}");
    let reports: Vec<Value> = printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let [filled, killed] = &reports[..] else { panic!("two reports were expected") };
    assert_eq!([&filled["signal"], &killed["signal"]], [9, 9]);

    let first = &filled["findings"][0];
    assert_eq!([&first["cause"], &first["certainty"]], ["memory_limit", "confirmed"]);
    assert!(first["evidence"].to_string().contains("is shared memory"));
    assert!(first["fixes"].to_string().contains("MemoryMax="));
    assert_eq!(filled["peaks"]["cgroup_memory"]["limit"], 128 << 20);
    assert_eq!(killed["findings"], Value::Array(vec![]));
}
