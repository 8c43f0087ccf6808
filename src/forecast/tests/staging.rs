//! Which growth counts as a leak.

use crate::forecast::Forecast;
use crate::forecast::testing::{FakeNode, MIB, SHM};
use crate::model::{Contents, Resource};

/// Runs for `seconds`. `mib` gives the data, the other allocated bytes and the holes at each second. Returns the
/// forecasts of the mount and of the job's memory.
fn forecasts(node: &mut FakeNode, seconds: u64, mib: impl Fn(u64) -> [u64; 3]) -> Vec<Forecast> {
    let mut all = Vec::new();
    for second in 0..seconds {
        let [data, other, holes] = mib(second).map(|mib| mib * MIB);
        node.segments = vec![(0, data), (1, other)];
        node.charge("job", 10, (data + other) / MIB, 0);
        if node.is_inventory_due() {
            let contents =
                Contents { allocated_bytes: data + other, hole_bytes: holes, data_bytes: data, data_files: 1 };
            node.contents.insert((SHM, 1000), contents);
        }
        node.tick();
        all.extend([Resource::ShmBytes, Resource::CgroupMemory].map(|of| node.limit_status(of, "job").forecast));
    }
    all.into_iter().flatten().collect()
}

fn idle_node(inventory_every: u64, idle_seconds: u64) -> FakeNode {
    let mut node = FakeNode { inventory_every, ..FakeNode::new() };
    node.start(1, "job");
    forecasts(&mut node, idle_seconds, |_| [0; 3]);
    node
}

#[test]
fn a_data_set_is_forecast_as_data_from_its_start_to_its_end() {
    for (every, shard_seconds) in [5, 20].into_iter().flat_map(|every| [1, 4, 9, 15].map(|shard| (every, shard))) {
        for idle in [30, 37, 44] {
            let staged = |second: u64| [second.min(150) / shard_seconds * shard_seconds * 6, 0, 0];
            let all = forecasts(&mut idle_node(every, idle), 260, staged);
            assert!(all.len() > 100 && all.iter().all(|forecast| !forecast.is_leak), "{every} {shard_seconds} {idle}");
        }
    }
}

#[test]
fn a_leak_is_found_after_staging_at_the_same_rate_whether_the_data_stays_or_goes() {
    for kept in [0, 400] {
        let mut node = idle_node(5, 30);
        forecasts(&mut node, 100, |second| [4 * second, 0, 0]);
        forecasts(&mut node, 48, |second| [kept, 4 * second, 0]);
        let all = forecasts(&mut node, 60, |second| [kept, 4 * (48 + second), 0]);
        assert!(all.len() == 120 && all.iter().all(|forecast| forecast.is_leak), "{kept}: {all:?}");
    }
}

#[test]
fn a_leak_is_found_beside_staging() {
    let all = forecasts(&mut idle_node(5, 30), 100, |second| [4 * second, 5 * second, 0]);
    assert!(all.len() > 100 && all.iter().all(|forecast| forecast.is_leak), "{all:?}");
}

#[test]
fn a_file_whose_size_was_set_first_is_forecast_only_if_it_does_not_fit() {
    let fill = |size: u64| move |second: u64| [0, (6 * second).min(size), size.saturating_sub(6 * second)];
    assert_eq!(forecasts(&mut idle_node(5, 32), 220, fill(950)), []);
    assert!(forecasts(&mut idle_node(5, 32), 100, fill(1200)).len() > 100);
}

#[test]
fn the_forecast_of_a_copy_ends_as_soon_as_the_copy_does() {
    let mut node = idle_node(5, 30);
    assert!(forecasts(&mut node, 105, |second| [6 * second.min(100), 0, 0]).len() > 100);
    assert_eq!(forecasts(&mut node, 20, |_| [600, 0, 0]), []);
}
