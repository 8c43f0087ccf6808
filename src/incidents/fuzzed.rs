//! Fuzzes the reader of the incident files.

use super::files;
use crate::fuzz::check;

const RECORD: &str = r#"{"version":1,"time":"2025-01-31T09:30:01.123Z","cause":"memory_limit","workload":"vision/train-7","workload_kind":"pod","uid":7,"pid":9,"start_ticks":5,"command":"python","source":"counter","mount":"/dev/shm","usage":{"used":5,"limit":6},"oom":{"kills":2,"shared_bytes":4,"reason":"shared_memory"},"holders":[{"uid":7,"amount":3}],"history":{"interval_seconds":2,"used":[1,5]}}"#;

#[test]
fn fuzz_stored_incidents() {
    let folder = tempfile::tempdir().unwrap();
    let load = |content: &[u8]| {
        std::fs::write(folder.path().join(files::CURRENT), content).unwrap();
        files::load(folder.path(), 100).incidents
    };
    let good = load(RECORD.as_bytes()).pop_back().unwrap();
    check(&[RECORD], |input| {
        // A record that follows damage must still load.
        let mut incidents = load(&[input, b"\n", RECORD.as_bytes()].concat());
        assert_eq!(incidents.pop_back().as_ref(), Some(&good));
        // Every loaded record can be served and printed.
        for incident in incidents {
            let served: super::Incident = serde_json::from_str(&serde_json::to_string(&incident).unwrap()).unwrap();
            assert_eq!(served.summary(), incident.summary());
        }
    });
}
