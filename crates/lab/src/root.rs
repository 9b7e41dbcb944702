//! Tests that need root say so when they cannot run.

use std::io::Write;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether the calling test must return at once because it is not root; says so if it must.
///
/// # Panics
///
/// Instead of skipping, when `DROPSLEUTH_REQUIRE_ROOT` is set.
#[must_use]
pub fn skip_without_root() -> bool {
    if is_root() {
        return false;
    }
    // The test harness names each thread after its test.
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("unnamed test");
    assert!(
        std::env::var_os("DROPSLEUTH_REQUIRE_ROOT").is_none(),
        "{test} needs root, and DROPSLEUTH_REQUIRE_ROOT forbids skipping it"
    );
    // The harness would swallow `eprintln!`.
    let _ = std::io::stderr().write_all(format!("SKIPPED (needs root): {test}\n").as_bytes());
    true
}

/// Leaves the test, saying so, unless it runs as root. In a test that returns a `Result`, write
/// `needs_root!(Ok(()))`.
#[macro_export]
macro_rules! needs_root {
    ($($result:expr)?) => {
        if $crate::skip_without_root() {
            return $($result)?;
        }
    };
}
