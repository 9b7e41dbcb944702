//! A segment of the agent's record: as it is, or made from one record on each line.
#![no_main]

use std::sync::LazyLock;

use dropsleuth_agent::history::{self, Query};
use dropsleuth_agent::time::Moment;

const START: &[u8] = b"dropsleuth segment\0\n\x01\0\0\0";
const NOW_US: u64 = 2_000_000_000_000_000;

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn frame(record: &[u8]) -> Vec<u8> {
    let packed = zstd::bulk::compress(record, 1).unwrap();
    let head = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
    [head.as_flattened(), &packed].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let segment = match bytes.starts_with(START) {
        true => bytes.to_vec(),
        false => {
            let frames = bytes.split(|&byte| byte == b'\n').flat_map(frame);
            START.iter().copied().chain(frames).collect()
        }
    };
    std::fs::write(FOLDER.path().join("00000001-1.segment"), segment).unwrap();
    let always = Query::new(Moment::At(0), Moment::Ago(0), NOW_US).unwrap();
    if let Ok(recording) = history::read(FOLDER.path(), always).and_then(|all| all.recording()) {
        dropsleuth_fuzz::judge(&[recording]);
    }
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    dropsleuth_fuzz::mutate_text(data, size, most, seed)
});
