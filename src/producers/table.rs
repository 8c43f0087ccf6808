//! The built-in producers. Each is one entry in [`built_in`], and no other code has to change.
//!
//! To add a producer:
//!
//! 1. Add an entry with its name and a pattern for its file names (see [`Producer::pattern`]). The first entry that
//!    matches a name wins. Use `on_request`. Use `collected` only if the producer's source shows that an object is
//!    never needed again once it has no holder, creator or custodian.
//! 2. Chain the methods that apply, such as `.mode(0o644)`. They are described below the table.
//! 3. Add a real file name to `NAMES` in this file, and a row to `docs/policy.md`. Unit tests check both.

use super::{Collected, ContentTest, Custodians, PYTHON_LIBRARIES, Producer, TORCH_LIBRARY, content};

const TRACKER_OF_CHILDREN: Custodians = Custodians::PythonTracker { inherited: true };
const TRACKER: Custodians = Custodians::PythonTracker { inherited: false };
const MPI_LIBRARIES: &[&str] = &["libmpi"];
const NVSHMEM_CAUTION: &str = "a person could choose its name, and the next run replaces it";

pub fn built_in() -> Vec<Producer> {
    let mut producers = vec![
        // These two must come first: `Catalogue::OTHER` and `Catalogue::SYSV` are their indexes.
        never("other", "", "no known producer creates this name, so it is treated as user data"),
        on_request("sysv", "", "System V segments persist by design").mode(0o777),
        // PID_RANDOM up to PyTorch 1.9, PID_COUNTER in 1.10, and PID_RANDOM_COUNTER since then.
        collected("torch", r"torch_(?<pid>\d+)_\d+(_\d+)?")
            .custodians(Custodians::TorchManager)
            .libraries(&[TORCH_LIBRARY])
            .content(content::torch),
        collected("nccl", r"nccl-[[:alnum:]]{6}").libraries(&["libnccl", "librccl"]).content(content::nccl),
        // Up to NCCL 2.11.
        collected("nccl", r"nccl-shm-(send|recv)-[0-9a-f]+(-\d+){2,3}"),
        // Older OpenMP runtimes create the file with mode 0666.
        collected("openmp", r"__KMP_REGISTERED_LIB_(?<pid>\d+)(_\d+)?").mode(0o666).libraries_unless_static(&["libomp", "libiomp"]),
        collected("python-semaphore", r"sem\.mp-[a-z0-9_]{8}").custodians(TRACKER_OF_CHILDREN).content(content::semaphore),
        collected("python-semaphore", r"sem\.loky-(?<pid>\d+)-[a-z0-9_]{8}").custodians(TRACKER_OF_CHILDREN).libraries_unless_static(PYTHON_LIBRARIES),
        // A child that the creator forked goes on using the folder, and keeps loky's tracker alive.
        collected("joblib", r"joblib_memmapping_folder_(?<pid>\d+)_[0-9a-f]+(_[0-9a-f]+)?")
            .folder_of(".pkl").libraries_unless_static(PYTHON_LIBRARIES)
            .custodians(TRACKER_OF_CHILDREN),
        // Up to joblib 0.11, with this spelling.
        collected("joblib", r"joblib_memmaping_pool_(?<pid>\d+)_\d+").folder_of(".pkl").libraries_unless_static(PYTHON_LIBRARIES),
        collected("openmpi", r"vader_segment\.[\w.-]+\.[0-9a-f]+\.\d+"),
        collected("openmpi", r"sm_segment\.[\w.-]+\.\d+\.[0-9a-f]+\.\d+"),
        // One-sided windows. The name ends in the job id, the rank and the communicator. For rdma, Open MPI 5 adds a pid,
        // which cannot be told from the other numbers.
        collected("openmpi", r"osc_(sm|ucx)\.[\w.-]+\.[0-9a-f]{5,8}\.\d+\.(\d+|0x[0-9a-f]+)").libraries(MPI_LIBRARIES).content(content::mpi_window),
        collected("openmpi", r"osc_rdma\.[\w.-]+\.[0-9a-f]{5,8}\.(\d+|0x[0-9a-f]+)(\.\d+)?").libraries(MPI_LIBRARIES).content(content::mpi_window),
        collected("mpich", r"mpich_shar_tmp[[:alnum:]]{6}"),
        // From MPICH 5: a hash of the job's name, and the node's number.
        collected("mpich", r"mpich_shm_[0-9a-f]{1,8}_\d+").content(content::mpich),
        collected("mpich", r"mpich_vci_[0-9a-f]{6,8}_\d+").libraries(MPI_LIBRARIES).content(content::mpich_vci),
        // The adapter's address, the queue pair's number and key, and the uid.
        collected("efa", r"fe80::[0-9a-f:]+_[0-9a-f]{4}_[0-9a-f]{8}_[0-9a-f]{4,8}").content(content::libfabric),
        // The job's key, the adapter, an instance and the context.
        collected("opx", r"opx\.shm\.[[:xdigit:]]{12,32}-[[:xdigit:]]{2}\.\d+\.\d+"),
        never("psm-affinity", r"psm[23]_.*affinity_shm.*", "all jobs on the node share it"),
        collected("psm", r"psm_shm\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").mode(0o700),
        // The name ends in the uid, the endpoint id and a counter. Later versions of PSM3 separate them with dots.
        collected("psm", r"psm[23]_shm\.[0-9a-f]{6,}"),
        collected("psm", r"psm3_shm\.\d+\.[0-9a-fx:.]+"),
        collected("vllm-offload", r"vllm_offload_[\w.-]+\.mmap").libraries(&[TORCH_LIBRARY]).content(content::vllm_offload),
        collected("triton", r"triton_python_backend_shm_region_\d+").mode(0o644).libraries(&["libtriton"]).content(content::triton),
        // A backend that is written in Python, such as vLLM's, puts its own name in place of `python`.
        collected("triton", r"triton_[\w.-]+_backend_shm_region_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").mode(0o644),
        collected("lmcache", r"lmcache_l1_pool_(?<pid>\d{1,7})").libraries(&[TORCH_LIBRARY]).content(content::lmcache),
        on_request("lmcache-named", r"lmcache_l1_pool_.+", "a person chose its name, and it has no header"),
        collected("sglang-loads", r"sglang_loads_[\w.-]+_[0-9a-f]{8}\.shm").content(content::sglang_loads),
        on_request("python-shm", r"psm_[0-9a-f]{8}", "a program may close it and pass the name on").custodians(TRACKER),
        on_request("paddle", r"paddle_(?<pid>\d+)_\d+_\d+", "a batch in flight has no holder and no custodian"),
        on_request("sglang", r"sgl_shm_.*_(?<pid>\d+)_[0-9a-f]+", "it has no holder during a hand-off").custodians(TRACKER),
        on_request("sglang", r"multi_tokenizer_args_(?<pid>\d+)", "it has no holder during a hand-off").custodians(TRACKER),
        on_request("openmpi-posix", r"open_mpi\.\d{4}", "a person could choose its name, and it has no header"),
        on_request("nvshmem", r"sysmem_symm_heap", NVSHMEM_CAUTION).mode(0o777),
        on_request("nvshmem", r"mps_shm_\d+", NVSHMEM_CAUTION).mode(0o777),
        on_request(
            "mosaicml",
            r"(?<group>\d{6})_(locals|barrier|next_epoch|resume|epoch_data|epoch_shape|cache_usage|shard_states|shard_access_times)",
            "its number is a slot that later jobs reuse",
        )
        .custodians(TRACKER),
        on_request("deepspeed", r"deepspeed_allreduce_buffer_(?<group>\d+_.*_\d+)_\d+", "later jobs reuse it on purpose"),
        on_request("cuda", r"cuda\.shm\.[0-9a-f]+\.(?<hexpid>[0-9a-f]+)\.[0-9a-f]+", "MPS clients need it while the daemon runs")
            .custodians(Custodians::Programs { commands: vec!["nvidia-cuda-mps-control".into()], arguments: Vec::new() })
            .mode(0o666),
        on_request("libfabric", r"(?<pid>\d+):\d+:\d+", "peers open it by name at any time"),
        unlinked_at_once("ray", r"plasma[[:alnum:]]{6}"),
        unlinked_at_once("dali", r"nvidia_dali_[[:alnum:]]{6}"),
        unlinked_at_once("mxnet", r"mx_[0-9a-f]+_[0-9a-f]+"),
        unlinked_at_once("ucx", r"ucx_shm_posix_[0-9a-f]+"),
        unlinked_at_once("python-heap", r"pym-\d+-.+"),
        unlinked_at_once("intel-mpi", r"Intel_MPI_[[:alnum:]]{6}"),
        unlinked_at_once("chromium", r"\.org\.chromium\.Chromium\.[[:alnum:]]{6}"),
        never("dlrover", r"(.+_)?ckpt_shm_\d+", "it is the newest checkpoint, left for the restarted trainer"),
        never("postgresql", r"PostgreSQL\.\d+", "the server needs it even while no process holds it"),
        self_managed("lttng", r"lttng-ust-wait-.+"),
        self_managed("pulseaudio", r"pulse-shm-\d+"),
        self_managed("fastdds", r"(sem\.)?fast(rtps|dds)_.+"),
        self_managed("iceoryx", r"(iceoryx_mgmt|iox1_.+)"),
        self_managed("libqb", r"qb-.+"),
    ];
    // The prefix is the pattern's leading letters, digits, `_` and `-`, and a name must start with it. So a pattern
    // must put alternatives and optional parts in parentheses: write `ab(c)?` and `(a|b)`, not `abc?` and `a|b`.
    for producer in &mut producers {
        producer.prefix =
            producer.pattern.chars().take_while(|&c| c.is_ascii_alphanumeric() || "_-".contains(c)).collect();
    }
    producers
}

/// A producer whose orphans are removed by default.
fn collected(name: &str, pattern: &str) -> Producer {
    Producer { collected: Collected::ByDefault, ..Producer::new(name, pattern) }
}

/// A producer whose orphans are removed only if a rule names it. `caution` tells users why.
fn on_request(name: &str, pattern: &str, caution: &'static str) -> Producer {
    Producer { collected: Collected::OnRequest, caution, ..Producer::new(name, pattern) }
}

/// A producer that is recognised but never collected. `caution` tells users why.
fn never(name: &str, pattern: &str, caution: &'static str) -> Producer {
    Producer { collected: Collected::Never, caution, ..Producer::new(name, pattern) }
}

fn unlinked_at_once(name: &str, pattern: &str) -> Producer {
    never(name, pattern, "its producer normally unlinks it at once, so a file that still has its name is unexplained")
}

fn self_managed(name: &str, pattern: &str) -> Producer {
    never(name, pattern, "its producer cleans up its own files")
}

impl Producer {
    /// The mode that the producer asks for, if that is not 0600. A umask may have cleared some of its bits.
    fn mode(self, mode: u16) -> Self {
        Self { mode, ..self }
    }

    /// The object is a folder, and the name of each file in it contains this text, such as `.pkl`.
    fn folder_of(self, file_extension: &'static str) -> Self {
        Self { folder: true, file_extension, mode: 0o777, ..self }
    }

    /// Every creator maps one of these libraries.
    fn libraries(self, libraries: &[&str]) -> Self {
        Self { creator_libraries: libraries.iter().map(|&library| library.into()).collect(), ..self }
    }

    /// A creator maps one of these libraries, unless it is linked statically.
    fn libraries_unless_static(self, libraries: &[&str]) -> Self {
        Self { links_statically: true, ..self.libraries(libraries) }
    }

    /// The processes that may pass a name on while no process holds the object.
    fn custodians(self, custodians: Custodians) -> Self {
        Self { custodians, ..self }
    }

    /// A test from `content.rs`. A producer needs one if a person could have chosen its names.
    fn content(self, test: ContentTest) -> Self {
        Self { content: Some(test), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Catalogue;
    use super::*;

    /// A name, its producer and the creator's pid in it.
    const NAMES: &[(&str, &str, Option<u32>)] = &[
        ("torch_18693_1954506624", "torch", Some(18693)),
        ("torch_3_2736277857_17", "torch", Some(3)),
        ("nccl-aB3xZ9", "nccl", None),
        ("nccl-shm-recv-6a1f0c2d-0-1-2", "nccl", None),
        ("nccl-shm-send-6a1f0c2d-0-1", "nccl", None),
        ("__KMP_REGISTERED_LIB_10_0", "openmp", Some(10)),
        ("__KMP_REGISTERED_LIB_10", "openmp", Some(10)),
        ("sem.mp-a_9xk2lq", "python-semaphore", None),
        ("sem.loky-10-u_z97d1v", "python-semaphore", Some(10)),
        ("joblib_memmapping_folder_10_00f2c6b9_26650717", "joblib", Some(10)),
        ("joblib_memmaping_pool_10_189405392", "joblib", Some(10)),
        ("vader_segment.gpu3.example.0.6ce80001.1", "openmpi", None),
        ("sm_segment.gpu3.1000.6ce80001.0", "openmpi", None),
        ("mpich_shar_tmpAb12Cd", "mpich", None),
        ("osc_sm.gpu3.example.6cfb0001.0.3", "openmpi", None),
        ("osc_ucx.gpu3.6cfb0001.0.0x100000003", "openmpi", None),
        ("osc_rdma.gpu3.6cfb0001.4", "openmpi", None),
        ("osc_rdma.gpu3.6cfb0001.0x100000003.4312", "openmpi", None),
        ("mpich_shm_3b63189e_0", "mpich", None),
        ("mpich_vci_3b63189e_0", "mpich", None),
        ("fe80::4a5:28ff:fe98:e500_0001_12918366_03e8", "efa", None),
        ("opx.shm.00112233445566778899aabbccddeeff-0A.0.12", "opx", None),
        ("psm2_shm.1000a3f", "psm", None),
        ("psm_shm.0a1b2c3d-0000-4e5f-8a9b-0c1d2e3f4a5b", "psm", None),
        ("psm3_shm.1000000000000005f2c0", "psm", None),
        ("psm3_shm.1000.0x5f2c03:0:a0001.0", "psm", None),
        ("psm2_hfi_affinity_shm.1", "psm-affinity", None),
        ("vllm_offload_4c1e-77.mmap", "vllm-offload", None),
        ("triton_python_backend_shm_region_3", "triton", None),
        ("triton_python_backend_shm_region_0a1b2c3d-0000-4e5f-8a9b-0c1d2e3f4a5b", "triton", None),
        ("triton_vllm_backend_shm_region_0a1b2c3d-0000-4e5f-8a9b-0c1d2e3f4a5b", "triton", None),
        ("lmcache_l1_pool_412", "lmcache", Some(412)),
        ("lmcache_l1_pool_serving", "lmcache-named", None),
        ("lmcache_l1_pool_20261230", "lmcache-named", None),
        ("psm_01d536d2", "python-shm", None),
        ("paddle_77_1234_5", "paddle", Some(77)),
        ("sgl_shm_mm_412_9f3a", "sglang", Some(412)),
        ("multi_tokenizer_args_412", "sglang", Some(412)),
        ("sglang_loads_tmpk2j4_x_9f3a01bc.shm", "sglang-loads", None),
        ("sysmem_symm_heap", "nvshmem", None),
        ("mps_shm_0", "nvshmem", None),
        ("open_mpi.0000", "openmpi-posix", None),
        ("000003_next_epoch", "mosaicml", None),
        ("deepspeed_allreduce_buffer_1000_127.0.0.1_29500_3", "deepspeed", None),
        ("cuda.shm.3e8.1f4.1", "cuda", Some(500)),
        ("4312:1000:0", "libfabric", Some(4312)),
        ("plasmaQx81Lm", "ray", None),
        ("nvidia_dali_Qx81Lm", "dali", None),
        ("mx_000010d8_00000001", "mxnet", None),
        ("ucx_shm_posix_1a2b3c", "ucx", None),
        ("pym-51-k2j4", "python-heap", None),
        ("Intel_MPI_Qx81Lm", "intel-mpi", None),
        (".org.chromium.Chromium.Qx81Lm", "chromium", None),
        ("ckpt_shm_0", "dlrover", None),
        ("run7_ckpt_shm_1", "dlrover", None),
        ("PostgreSQL.1804289383", "postgresql", None),
        ("lttng-ust-wait-8-1000", "lttng", None),
        ("pulse-shm-12345", "pulseaudio", None),
        ("fastrtps_port7411", "fastdds", None),
        ("iceoryx_mgmt", "iceoryx", None),
        ("iox1_0_i_management", "iceoryx", None),
        ("qb-1201-1305-9-x1", "libqb", None),
    ];

    #[test]
    fn every_entry_recognises_its_names() {
        let catalogue = Catalogue::new([]);
        for &(name, producer, creator) in NAMES {
            let found = catalogue.get(catalogue.recognise(name.as_bytes()));
            assert_eq!(found.name, producer, "{name}");
            assert_eq!(found.parts(name.as_bytes()).unwrap().creator, creator, "{name}");
        }
        for producer in built_in().iter().filter(|producer| !producer.pattern.is_empty()) {
            assert!(
                NAMES.iter().any(|(name, ..)| producer.makes(name.as_bytes())),
                "no name tests {}",
                producer.pattern
            );
        }
        assert_eq!([Catalogue::OTHER, Catalogue::SYSV].map(|id| &catalogue.get(id).name), ["other", "sysv"]);
    }

    #[test]
    fn look_alikes_are_users_data() {
        let catalogue = Catalogue::new([]);
        for name in [
            "torch_model.pt",
            "torch_cache",
            "torch_1_2.bak",
            "torch_1_2\n",
            "xtorch_1_2",
            "torch_１_2",
            "nccl-debug.log",
            "psm2_shm.2026",
            "osc_rdma.run.2026.1",
            "osc_sm.log",
            "mpich_vci_1_2",
            "opx.shm.log",
            "opx.shm.20261230-01.1.1",
            "triton_my_backend_shm_region_1",
            "triton_python_backend_shm_region_2026-01-02",
            "",
        ] {
            assert_eq!(catalogue.recognise(name.as_bytes()), Catalogue::OTHER, "{name}");
        }
    }

    #[test]
    fn the_docs_list_every_producer() {
        let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/policy.md")).unwrap();
        for producer in built_in() {
            assert!(docs.contains(&format!("`{}`", producer.name)), "docs/policy.md lacks {}", producer.name);
        }
    }
}
