//! What the fuzz targets share.

use dropsleuth_core::model::Recording;
use dropsleuth_core::redact::Redactor;
use dropsleuth_core::{changes, diagnose_all, plan, timeline};

/// Does with recordings all that a command may, since what parses can still upset a rule.
pub fn judge(recordings: &[Recording]) {
    let report = diagnose_all(recordings);
    Redactor::default().json(&mut serde_json::to_value(&report).expect("all keys are text"));
    for recording in recordings {
        timeline::timeline(recording);
        changes::between(&recordings[0], recording);
        plan::export(&plan::plan(recording, &[], true));
    }
}

/// A mutator for text. Changing bytes seldom makes a number at the edge of its type, so this puts
/// one in half of the time.
pub fn mutate_text(data: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
    const EDGES: &[&str] = &[
        "0",
        "1",
        "65535",
        "2147483647",
        "4294967295",
        "9223372036854775807",
        "18446744073709551615",
        "1e308",
    ];
    let mut random = fastrand::Rng::with_seed(seed.into());
    let mut text = data[..size].to_vec();
    for _ in 0..random.usize(..4) * usize::from(random.bool()) {
        let from = random.usize(..=text.len());
        let Some(digit) = text[from..].iter().position(u8::is_ascii_digit) else { continue };
        let other = |byte: &u8| !byte.is_ascii_digit();
        let start = text[..from + digit].iter().rposition(other).map_or(0, |before| before + 1);
        let end = text[start..].iter().position(other).map_or(text.len(), |length| start + length);
        text.splice(start..end, EDGES[random.usize(..EDGES.len())].bytes());
    }
    if text == data[..size] || text.len() > most.min(data.len()) {
        return libfuzzer_sys::fuzzer_mutate(data, size, most);
    }
    data[..text.len()].copy_from_slice(&text);
    text.len()
}
