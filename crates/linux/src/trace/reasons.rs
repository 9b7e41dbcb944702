//! Drop reason names, read from BTF because their numbers differ from kernel to kernel.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::ptr::NonNull;
use std::{fs, slice};

use libbpf_sys as sys;

/// Subsystems, which may be modules, put their id above the low 16 bits.
const FIRST_SUBSYSTEM_REASON: u32 = 1 << 16;

type Names = HashMap<u32, String>;

#[derive(Default)]
pub struct Reasons {
    built_in: Names,
    /// Read again for each unknown reason, since modules come and go.
    of_modules: RefCell<Names>,
}

impl Reasons {
    pub fn load() -> Self {
        let built_in = Btf::kernel().map(|kernel| names_in(&kernel, 1)).unwrap_or_default();
        Self { built_in, ..Self::default() }
    }

    pub fn exist(&self) -> bool {
        !self.built_in.is_empty()
    }

    /// Every name, those of the loaded modules too.
    pub fn all(&self) -> Vec<String> {
        self.built_in.values().cloned().chain(names_in_modules().into_values()).collect()
    }

    /// False for the values that say that the buffer was put to use.
    pub fn is_drop(&self, reason: u32) -> bool {
        let name = self.built_in.get(&reason).map(String::as_str);
        !matches!(name, Some("SKB_CONSUMED" | "SKB_NOT_DROPPED_YET"))
    }

    pub fn name(&self, reason: u32) -> Option<String> {
        if let Some(name) = self.built_in.get(&reason) {
            return (name != "NOT_SPECIFIED").then(|| name.clone());
        }
        if !self.exist() {
            return None;
        }
        let mut names = self.of_modules.borrow_mut();
        if !names.contains_key(&reason) {
            names.extend(names_in_modules());
        }
        Some(names.entry(reason).or_insert_with(|| format!("UNKNOWN_{reason}")).clone())
    }
}

fn names_in_modules() -> Names {
    let mut names = Names::new();
    let (Some(kernel), Ok(files)) = (Btf::kernel(), fs::read_dir("/sys/kernel/btf")) else {
        return names;
    };
    for file in files.flatten().filter(|file| file.file_name() != "vmlinux") {
        let name = CString::new(file.file_name().into_vec()).unwrap_or_default();
        // SAFETY: both pointers are valid, and `kernel` outlives the module's BTF.
        let module = unsafe { sys::btf__load_module_btf(name.as_ptr(), kernel.0.as_ptr()) };
        if let Some(module) = NonNull::new(module).map(Btf) {
            names.extend(names_in(&module, kernel.type_count()));
        }
    }
    names
}

fn names_in(btf: &Btf, first_type: u32) -> Names {
    let mut names = Names::new();
    let enums = (first_type..btf.type_count()).filter_map(|id| btf.enum_at(id));
    for (enum_name, members) in enums.filter(|(name, _)| name.ends_with("_drop_reason")) {
        for member in members {
            let (name, value) = (btf.text(member.name_off), member.val.cast_unsigned());
            // Other enums of such a name hold numbers that never reach the tracepoint.
            let is_reason = enum_name == "skb_drop_reason" || value >= FIRST_SUBSYSTEM_REASON;
            if is_reason && !name.starts_with('_') {
                names.insert(value, name.trim_start_matches("SKB_DROP_REASON_").into());
            }
        }
    }
    names
}

/// libbpf-rs has a type for this, but cannot open a module's BTF.
struct Btf(NonNull<sys::btf>);

impl Btf {
    fn kernel() -> Option<Self> {
        // SAFETY: takes nothing, and returns null or an object that we own.
        NonNull::new(unsafe { sys::btf__load_vmlinux_btf() }).map(Self)
    }

    fn type_count(&self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { sys::btf__type_cnt(self.0.as_ptr()) }
    }

    fn text(&self, offset: u32) -> &str {
        // SAFETY: libbpf returns null or a C string that lives as long as the object.
        unsafe {
            let text = sys::btf__name_by_offset(self.0.as_ptr(), offset);
            if text.is_null() { "" } else { CStr::from_ptr(text).to_str().unwrap_or("") }
        }
    }

    fn enum_at(&self, id: u32) -> Option<(&str, &[sys::btf_enum])> {
        // SAFETY: libbpf returns null or a type that lives as long as the object, and has checked
        // that an enum is followed by as many members as the low bits of `info` say.
        unsafe {
            let pointer = sys::btf__type_by_id(self.0.as_ptr(), id);
            let header = pointer.as_ref()?;
            ((header.info >> 24) & 0x1f == sys::BTF_KIND_ENUM).then(|| {
                let count = (header.info & 0xffff) as usize;
                (self.text(header.name_off), slice::from_raw_parts(pointer.add(1).cast(), count))
            })
        }
    }
}

impl Drop for Btf {
    fn drop(&mut self) {
        // SAFETY: we own the object, and nothing borrows from it any more.
        unsafe { sys::btf__free(self.0.as_ptr()) }
    }
}
