//! Relocates a compiled object for the running kernel, and loads its programs.

use std::error::Error;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::maps::MapData;
use aya_obj::btf::BtfFeatures;

use super::Unavailable;
use super::kernel_types::KernelTypes;
use super::sys::{self, Attachment};
use crate::model::HashMap;

pub struct Object {
    parsed: aya_obj::Object,
    /// The object's own BTF, loaded into the kernel.
    own_types: OwnedFd,
    maps: HashMap<String, MapData>,
    kernel: KernelTypes,
}

impl Object {
    pub fn new(elf: &[u8]) -> Result<Self, Unavailable> {
        let kernel = KernelTypes::read().map_err(Unavailable::NoBtf)?;
        Self::relocate(elf, kernel).map_err(|error| Unavailable::refused(&*error))
    }

    fn relocate(elf: &[u8], kernel: KernelTypes) -> Result<Self, Box<dyn Error>> {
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
        Ok(Self { parsed, own_types, maps, kernel })
    }

    /// Loads and verifies a program for one kernel function, but does not attach it.
    pub fn load(&self, program: &str, attachment: Attachment, function: &str) -> std::io::Result<OwnedFd> {
        let missing = || std::io::Error::other(format!("the kernel has no function {function}"));
        let target = self.kernel.function(function).ok_or_else(missing)?;
        let code = &self.parsed.functions[&self.parsed.programs[program].function_key()];
        sys::load_program(code, &self.parsed.license, self.own_types.as_fd(), attachment, target)
    }

    /// Call this only after loading the programs that use the map.
    pub fn take_map(&mut self, name: &str) -> MapData {
        self.maps.remove(name).expect("the object defines this map")
    }
}
