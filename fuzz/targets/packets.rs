//! One capture, or several of a path. Each pcapng section is taken for a capture of its own.
#![no_main]

use std::io::Cursor;

use dropsleuth_packets::{Options, Source, analyse};

const SECTION: &[u8] = b"\x0a\x0d\x0d\x0a";

fn source(bytes: &[u8]) -> Source {
    let bytes = bytes.to_vec();
    let open = Box::new(move || Ok(Box::new(Cursor::new(bytes.clone())) as _));
    Source { file: "file".into(), name: "point".into(), netns: None, device: None, open }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = Options { sketch: true, batch: 7, ..Options::default() };
    let _ = analyse(&[source(bytes)], &options);
    let _ = dropsleuth_conntrack::load::from_capture(bytes);

    let mut cuts: Vec<_> =
        (0..bytes.len()).filter(|&at| bytes[at..].starts_with(SECTION)).collect();
    cuts.push(bytes.len());
    let sources: Vec<_> = cuts.windows(2).map(|cut| source(&bytes[cut[0]..cut[1]])).collect();
    if sources.len() > 1 {
        let _ = analyse(&sources, &options);
    }
});
