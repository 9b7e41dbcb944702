//! The kernel's own description of its types.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::slice;

use libbpf_sys as sys;

/// libbpf-rs has a type for this, but cannot open a module's BTF.
pub struct Btf<'base>(NonNull<sys::btf>, PhantomData<&'base ()>);

pub struct Struct<'a> {
    btf: &'a Btf<'a>,
    pub size: u32,
    members: &'a [sys::btf_member],
}

impl Btf<'_> {
    pub fn kernel() -> Option<Self> {
        // SAFETY: takes nothing, and returns null or an object that we own.
        NonNull::new(unsafe { sys::btf__load_vmlinux_btf() }).map(|btf| Self(btf, PhantomData))
    }

    /// A loaded module's types, on top of the kernel's.
    pub fn module(&self, name: &str) -> Option<Btf<'_>> {
        let name = CString::new(name).ok()?;
        // SAFETY: both pointers are valid, and the result cannot outlive the object it builds on.
        let module = unsafe { sys::btf__load_module_btf(name.as_ptr(), self.0.as_ptr()) };
        NonNull::new(module).map(|btf| Btf(btf, PhantomData))
    }

    pub fn struct_named(&self, name: &str) -> Option<Struct<'_>> {
        let name = CString::new(name).ok()?;
        // SAFETY: as in `enum_at`; a struct is followed by its members in the same way.
        unsafe {
            let id =
                sys::btf__find_by_name_kind(self.0.as_ptr(), name.as_ptr(), sys::BTF_KIND_STRUCT);
            let pointer = sys::btf__type_by_id(self.0.as_ptr(), id.try_into().ok()?);
            let header = pointer.as_ref()?;
            let count = (header.info & 0xffff) as usize;
            let members = slice::from_raw_parts(pointer.add(1).cast(), count);
            Some(Struct { btf: self, size: header.__bindgen_anon_1.size, members })
        }
    }

    pub fn type_count(&self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { sys::btf__type_cnt(self.0.as_ptr()) }
    }

    pub fn text(&self, offset: u32) -> &str {
        // SAFETY: libbpf returns null or a C string that lives as long as the object.
        unsafe {
            let text = sys::btf__name_by_offset(self.0.as_ptr(), offset);
            if text.is_null() { "" } else { CStr::from_ptr(text).to_str().unwrap_or("") }
        }
    }

    pub fn enum_at(&self, id: u32) -> Option<(&str, &[sys::btf_enum])> {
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

impl Struct<'_> {
    /// In bytes.
    pub fn offset_of(&self, member: &str) -> Option<u32> {
        let member = self.members.iter().find(|it| self.btf.text(it.name_off) == member)?;
        // The top bits may hold the width of a bit field.
        Some((member.offset & 0x00ff_ffff) / 8)
    }
}

impl Drop for Btf<'_> {
    fn drop(&mut self) {
        // SAFETY: we own the object, and nothing borrows from it any more.
        unsafe { sys::btf__free(self.0.as_ptr()) }
    }
}
