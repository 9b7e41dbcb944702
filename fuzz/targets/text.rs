//! Pasted output.
#![no_main]

use dropsleuth_input::{decoded, text::TextReader};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = std::io::read_to_string(decoded(bytes)).expect("any bytes make a text");
    let mut reader = TextReader::default();
    reader.begin("paste", "");
    if reader.read(&text).is_ok() {
        dropsleuth_fuzz::judge(&reader.finish().recordings);
    }
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    dropsleuth_fuzz::mutate_text(data, size, most, seed)
});
