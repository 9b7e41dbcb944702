//! Generated captures with a known truth.
#![allow(dead_code, reason = "each test file uses its own part")]

pub mod path;
pub mod traffic;
pub mod wire;

use std::io::{Cursor, Read};
use std::rc::Rc;

use dropsleuth_packets::Source;

/// Sources named `0`, `1` and so on.
pub fn sources(files: impl IntoIterator<Item = Vec<u8>>) -> Vec<Source> {
    let source = |(index, bytes): (usize, Vec<u8>)| {
        let bytes: Rc<[u8]> = bytes.into();
        let open = Box::new(move || Ok(Box::new(Cursor::new(bytes.clone())) as Box<dyn Read>));
        Source { file: index.to_string(), name: index.to_string(), netns: None, device: None, open }
    };
    files.into_iter().enumerate().map(source).collect()
}
