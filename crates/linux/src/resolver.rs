//! Host names in a static binary.

/// A static glibc would load the host's own NSS modules, which can crash it when they were built
/// for another glibc. This keeps it to /etc/hosts and DNS, which it has built in.
///
/// Call it before any thread starts.
pub fn keep_self_contained() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    #[expect(unsafe_code)]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: declared in <nss.h>; it only reads the two C strings.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
