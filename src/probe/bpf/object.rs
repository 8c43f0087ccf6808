//! Relocates a compiled object for the running kernel, and loads its programs.

use std::error::Error;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::maps::MapData;
use aya::util::KernelVersion;
use aya_obj::btf::BtfFeatures;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::kernel_types::{KernelTypes, missing};
use super::sys::{self, Attachment};
use super::{Unavailable, placeholders};
use crate::model::HashMap;

pub struct Object {
    parsed: aya_obj::Object,
    /// The object's own BTF, loaded into the kernel.
    own_types: OwnedFd,
    maps: HashMap<String, MapData>,
    kernel: KernelTypes,
    _memlock: Option<RaisedMemlock>,
}

impl Object {
    pub fn new(elf: &[u8]) -> Result<Self, Unavailable> {
        let kernel = KernelTypes::read().map_err(Unavailable::NoBtf)?;
        Self::relocate(elf, kernel).map_err(|error| Unavailable::refused(&*error))
    }

    fn relocate(elf: &[u8], kernel: KernelTypes) -> Result<Self, Box<dyn Error>> {
        let memlock = RaisedMemlock::if_needed();
        let mut parsed = aya_obj::Object::parse(elf)?;
        // Every kernel that can run the programs supports all BTF features that they use.
        let features = BtfFeatures::new(true, true, true, true, true, true, true, true);
        let types = parsed.fixup_and_sanitize_btf(&features)?.ok_or("the object has no BTF")?;
        let own_types = sys::load_types(&types.to_bytes())?;
        let kernel_types = kernel.named_in(types).ok_or("the BTF has an unknown format")?;
        parsed.relocate_btf(&kernel_types)?;

        let definitions = std::mem::take(&mut parsed.maps);
        let mut maps = HashMap::default();
        for (name, definition) in &definitions {
            maps.insert(name.clone(), MapData::create(definition.clone(), name, Some(own_types.as_fd()))?);
        }
        let code_sections = parsed.functions.keys().map(|&(section, _)| section).collect();
        let created = maps.iter().map(|(name, map)| (name.as_str(), map.fd().as_fd().as_raw_fd(), &definitions[name]));
        parsed.relocate_maps(created, &code_sections)?;
        parsed.relocate_calls(&code_sections)?;
        Ok(Self { parsed, own_types, maps, kernel, _memlock: memlock })
    }

    /// Loads and verifies a program for one kernel function, but does not attach it.
    pub fn load(&self, program: &str, attachment: Attachment, function: &str) -> std::io::Result<OwnedFd> {
        let target = self.kernel.function(function).ok_or_else(|| missing(&format!("function {function}")))?;
        let mut code = self.parsed.functions[&self.parsed.programs[program].function_key()].clone();
        placeholders::complete(&mut code.instructions, &self.kernel, target)?;
        sys::load_program(&code, &self.parsed.license, self.own_types.as_fd(), attachment, target)
    }

    /// Call this only after loading the programs that use the map.
    pub fn take_map(&mut self, name: &str) -> MapData {
        self.maps.remove(name).expect("the object defines this map")
    }
}

/// Before Linux 5.11, maps and programs count against the limit of locked memory. Dropping this restores the limit,
/// which a child would otherwise inherit.
struct RaisedMemlock(Rlimit);

impl RaisedMemlock {
    fn if_needed() -> Option<Self> {
        KernelVersion::current().ok().filter(|&version| version < KernelVersion::new(5, 11, 0))?;
        let before = getrlimit(Resource::Memlock);
        let raise = |to| setrlimit(Resource::Memlock, Rlimit { current: to, maximum: to });
        raise(None).or_else(|_| raise(before.maximum)).ok().map(|()| Self(before))
    }
}

impl Drop for RaisedMemlock {
    fn drop(&mut self) {
        // Lowering a limit cannot fail.
        let _ = setrlimit(Resource::Memlock, self.0);
    }
}
