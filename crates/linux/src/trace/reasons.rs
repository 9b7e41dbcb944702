//! Drop reason names, read from BTF because their numbers differ from kernel to kernel.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::ptr::NonNull;
use std::{fs, slice};

use libbpf_sys as sys;

/// Subsystems, which may be modules, put their id above the low 16 bits.
const FIRST_SUBSYSTEM_REASON: u32 = 1 << 16;

#[derive(Default)]
pub struct Reasons {
    names: HashMap<u32, String>,
}

impl Reasons {
    /// `None` when the kernel has no BTF.
    pub fn load() -> Option<Self> {
        let mut reasons = Self::default();
        reasons.add(&Btf::kernel()?, 1);
        Some(reasons)
    }

    pub fn exist(&self) -> bool {
        !self.names.is_empty()
    }

    /// False for the values that say that the buffer was put to use.
    pub fn is_drop(&self, reason: u32) -> bool {
        let name = self.names.get(&reason).map(String::as_str);
        !matches!(name, Some("SKB_CONSUMED" | "SKB_NOT_DROPPED_YET"))
    }

    pub fn name(&mut self, reason: u32) -> Option<String> {
        if !self.exist() {
            return None;
        }
        if reason >= FIRST_SUBSYSTEM_REASON && !self.names.contains_key(&reason) {
            self.add_modules();
        }
        let name = self.names.entry(reason).or_insert_with(|| format!("UNKNOWN_{reason}"));
        (name != "NOT_SPECIFIED" && name != "SKB_NOT_DROPPED_YET").then(|| name.clone())
    }

    fn add_modules(&mut self) {
        let (Some(kernel), Ok(files)) = (Btf::kernel(), fs::read_dir("/sys/kernel/btf")) else {
            return;
        };
        for file in files.flatten().filter(|file| file.file_name() != "vmlinux") {
            let name = CString::new(file.file_name().into_vec()).unwrap_or_default();
            // SAFETY: both pointers are valid, and `kernel` outlives the module's BTF.
            let module = unsafe { sys::btf__load_module_btf(name.as_ptr(), kernel.0.as_ptr()) };
            if let Some(module) = NonNull::new(module).map(Btf) {
                self.add(&module, kernel.type_count());
            }
        }
    }

    fn add(&mut self, btf: &Btf, first_type: u32) {
        for (enum_name, members) in (first_type..btf.type_count()).filter_map(|id| btf.enum_at(id))
        {
            if !enum_name.ends_with("_drop_reason") {
                continue;
            }
            for member in members {
                let (name, value) = (btf.text(member.name_off), member.val.cast_unsigned());
                // Other enums of such a name hold numbers that never reach the tracepoint.
                let is_reason = enum_name == "skb_drop_reason" || value >= FIRST_SUBSYSTEM_REASON;
                if is_reason && !name.starts_with('_') {
                    self.names.insert(value, name.trim_start_matches("SKB_DROP_REASON_").into());
                }
            }
        }
    }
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
