//! Ctrl-C: the first asks the command to wind up, the second ends it at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

static REQUESTED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// Starts catching Ctrl-C, SIGTERM and SIGHUP, and gives the flag that they set.
pub fn catch() -> Arc<AtomicBool> {
    let install = || {
        let requested = Arc::new(AtomicBool::new(false));
        // Registering only fails for signals that cannot be caught, which these are not.
        let _ = flag::register_conditional_shutdown(SIGINT, 2, requested.clone());
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            let _ = flag::register(signal, requested.clone());
        }
        requested
    };
    REQUESTED.get_or_init(install).clone()
}

pub fn requested() -> bool {
    REQUESTED.get().is_some_and(|requested| requested.load(Ordering::Relaxed))
}
