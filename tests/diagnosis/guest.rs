//! Diagnosis with real cgroups, sysctls and OOM kills, which need a virtual machine.

#[path = "../support/guest.rs"]
mod machine;

use serde_json::{Value, json};

use super::support::entry;
use super::{assert_first, causes, snippet};

#[test]
#[ignore = "boots a guest"]
fn real_cgroups_sysctls_and_kills_are_diagnosed() {
    let output = machine::Guest::with_shmwarden().run("tests/diagnosis/in-guest");
    let result = |name: &str| -> Value {
        let line = output.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_else(|| panic!("{output}"));
        serde_json::from_str(line).unwrap()
    };
    let finding = |name, cause| entry(&result(name), "findings", "cause", cause);

    let too_large = finding("limited", "memory_limit");
    assert!(too_large["summary"].to_string().contains("the memory limit is 100 MiB"), "{too_large:#}");
    assert!(snippet(&too_large, "systemd_memory").contains("MemoryMax="));
    assert!(snippet(&finding("limited", "fd_limit"), "systemd_limit").contains("LimitNOFILE="));
    assert!(finding("limited", "removed_externally")["evidence"].to_string().contains("logind's default"));
    assert!(!causes(&result("limited")).contains(&"map_count"));
    assert_eq!(entry(&result("size"), "bounds", "limit", "memory")["workers"], 3);

    assert!(snippet(&finding("sysctls", "map_count"), "max_map_count").contains("vm.max_map_count=1048576"));
    let missing = result("sysctls")["missing_features"]
        .as_array()
        .unwrap()
        .iter()
        .map(|feature| feature["feature"].clone())
        .collect::<Value>();
    assert_eq!(missing, json!(["file_leases", "descriptor_counts"]), "on Linux 6.1");

    assert_first(&result("killed"), "memory_limit", "confirmed");
    assert_first(&result("container"), "memory_limit", "confirmed");
    assert_first(&result("stranger"), "memory_limit", "likely");
    let incidents = result("incidents");
    assert_eq!(incidents["incidents"][0]["source"], "hook");
    assert!(!incidents.to_string().contains("fd_limit"), "{incidents:#}");
}
