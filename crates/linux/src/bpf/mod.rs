//! The structs that each program shares with user space, as `build.rs` generates them.

pub mod branch {
    include!(concat!(env!("OUT_DIR"), "/branch.rs"));
}

pub mod drops {
    include!(concat!(env!("OUT_DIR"), "/drops.rs"));
}

pub mod stream {
    include!(concat!(env!("OUT_DIR"), "/stream.rs"));
}

/// A C string, unless it is empty.
pub fn text(chars: &[i8]) -> Option<String> {
    let text = chars.split(|&char| char == 0).next().filter(|text| !text.is_empty())?;
    Some(String::from_utf8_lossy(bytemuck::cast_slice(text)).into_owned())
}
