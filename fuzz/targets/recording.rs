//! A saved recording, and the JSON inside one, which its checksum would hide from the fuzzer.
#![no_main]

use dropsleuth_core::format;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = bytes.to_vec();
    if !format::is_recording(bytes) {
        file =
            [&b"dropsleuth\0\n\x01\0\0\0"[..], &zstd::bulk::compress(bytes, 1).unwrap()].concat();
    }
    if let Ok(recording) = format::read(&file[..]) {
        dropsleuth_fuzz::judge(&[recording]);
    }
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    dropsleuth_fuzz::mutate_text(data, size, most, seed)
});
