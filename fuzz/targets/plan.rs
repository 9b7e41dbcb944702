//! Tuning plans and undo journals.
#![no_main]

use dropsleuth_core::plan::{Journal, Plan, export};

libfuzzer_sys::fuzz_target!(|file: &str| {
    if let Ok(plan) = Plan::read(file) {
        export(&plan);
        let text = plan.to_text();
        assert_eq!(Plan::read(&text).expect("what was written opens").to_text(), text);
    }
    if let Ok(journal) = Journal::read(file) {
        let text = journal.to_text();
        assert_eq!(Journal::read(&text).expect("what was written opens").to_text(), text);
    }
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    dropsleuth_fuzz::mutate_text(data, size, most, seed)
});
