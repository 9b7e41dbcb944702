//! The C library's allocator.

/// Makes all threads share one heap. glibc gives each its own and keeps what was freed in it, so a
/// long-lived process would hold every thread's peak at once. Call this before starting any.
#[allow(unsafe_code)]
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: takes two numbers, and only changes where later allocations come from.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
