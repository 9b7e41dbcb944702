//! Packet captures: reading and writing them, decoding through tunnels, and finding loss in them.

#![forbid(unsafe_code)]

pub mod decode;
pub mod file;
