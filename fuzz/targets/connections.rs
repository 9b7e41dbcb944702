//! Listings of a connection table, event logs, and CSV files of flows.
#![no_main]

use dropsleuth_conntrack::load;
use dropsleuth_input::{clean, conntrack};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = conntrack::listing(text, "listing");
    let lines = clean::lines(text).map(|line| line.text);
    let _ = if load::is_event_log(text) { load::from_events(lines) } else { load::from_csv(text) };
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    dropsleuth_fuzz::mutate_text(data, size, most, seed)
});
