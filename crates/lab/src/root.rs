//! Tests that cannot run say so, and in CI they fail.

use std::io::Write;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Says that the calling test, or a part of it, is left out because it `needs` something.
///
/// # Panics
///
/// When `DROPSLEUTH_REQUIRE_ROOT` is set, as in CI.
pub fn skip(needs: &str) {
    // The test harness names each thread after its test.
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("unnamed test");
    assert!(
        std::env::var_os("DROPSLEUTH_REQUIRE_ROOT").is_none(),
        "{test} needs {needs}, and DROPSLEUTH_REQUIRE_ROOT forbids skipping it"
    );
    // The harness would swallow `eprintln!`.
    let _ = std::io::stderr().write_all(format!("SKIPPED (needs {needs}): {test}\n").as_bytes());
}

/// Whether the calling test must return at once because it is not root; see [`skip`].
#[must_use]
pub fn skip_without_root() -> bool {
    if !is_root() {
        skip("root");
    }
    !is_root()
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
