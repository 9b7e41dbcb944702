//! The probe's protocol, and its list of peers.
#![no_main]

use dropsleuth_probe::peers;
use dropsleuth_probe::wire::{Datagram, Opening, Reply, Request, encode_frame, parse_frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(opening) = Opening::parse(bytes) {
        assert_eq!(Opening::parse(&opening.encode()), Ok(opening));
    }
    if let Ok(datagram) = Datagram::parse(bytes) {
        assert_eq!(Datagram::parse(&datagram.encode()), Ok(datagram));
    }
    if let Ok(request) = parse_frame::<Request>(bytes) {
        parse_frame::<Request>(&encode_frame(&request).unwrap()[4..]).expect("it parses again");
    }
    if let Ok(reply) = parse_frame::<Reply>(bytes) {
        parse_frame::<Reply>(&encode_frame(&reply).unwrap()[4..]).expect("it parses again");
    }
    if let Ok(text) = str::from_utf8(bytes) {
        let _ = peers::parse(text, |address| Ok(address.parse()?));
    }
});
