//! Fuzz tests for configs and segment names. The tests for the kernel's files are beside their parsers.

use super::check;
use crate::config::{Config, DurationValue, Size};
use crate::producers::{Catalogue, Collected};
use crate::text;

#[test]
fn fuzz_sizes_and_durations() {
    check(&["64Mi", "1.5 GiB", "8g", "64MB", "1e3", "1h 30m", "1.5h", "90 Minutes", "500ms"], |input| {
        let written = String::from_utf8_lossy(input);
        if let Ok(size) = written.parse::<Size>() {
            assert_eq!(size.to_string().parse(), Ok(size));
            assert!(written.contains(|c: char| c.is_ascii_digit()) && text::bytes(size.0).len() < 10);
        }
        if let Ok(duration) = written.parse::<DurationValue>() {
            assert_eq!(duration.to_string().parse(), Ok(duration));
            assert!(std::time::Instant::now().checked_add(duration.0).is_some());
        }
    });
}

#[test]
fn fuzz_config() {
    let samples = [
        "[gc]\nmode = \"Enforce\"\nmin_age = \"1h 30m\"\npressure = \"50%\"\nmax_bytes_per_pass = \"8g\"\n",
        "\u{feff}[web]\r\nlisten_address = \":10746\"\r\n[scan]\r\ncpu_percent = 1.5\r\nextra_mounts = [\"/a\"]\r\n",
        "[[gc.rules]]\naction = 'protect'\nproducer = ['torch']\nname = 'torch_[0-9]*'\nuser = 1000\nmin_age = 0\n",
        "[[producers]]\nname = 'mine'\npattern = 'mine_(?<pid>\\d+)'\n",
    ];
    check(&samples, |input| {
        if let Ok(config) = Config::parse(&text::decode(input)) {
            let printed = toml::to_string(&config).unwrap();
            assert_eq!(Config::parse(&printed).unwrap(), config, "{printed}");
        }
    });
}

#[test]
fn fuzz_segment_names() {
    let catalogue = Catalogue::new([]);
    let samples = [
        "torch_3_2736277857_17",
        "nccl-aB3xZ9",
        "sem.loky-10-u_z97d1v",
        "joblib_memmapping_folder_10_00f2c6b9_26650717",
        "vader_segment.gpu3.0.6ce80001.1",
        "cuda.shm.3e8.1f4.1",
        "000003_next_epoch",
        "__KMP_REGISTERED_LIB_10_0",
    ];
    check(&samples, |name| {
        let producer = catalogue.get(catalogue.recognise(name));
        // The fast lookup by prefix must agree with trying every pattern.
        let by_pattern =
            catalogue.iter().find(|candidate| !candidate.pattern.is_empty() && candidate.parts(name).is_some());
        if producer.parts(name).is_some() || producer.name == "other" {
            assert_eq!(by_pattern.map_or("other", |candidate| &candidate.name), producer.name);
        }
        let shown = text::from_bytes(name);
        assert!(!text::printable(&shown).contains(char::is_control));
        if producer.collected == Collected::ByDefault {
            assert!(name.iter().all(u8::is_ascii_graphic), "no producer makes such a name");
        }
    });
}
