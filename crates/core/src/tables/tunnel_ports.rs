//! The UDP ports that tunnels usually have.

/// IANA's, that of its generic protocol extension, and Linux's default.
pub const VXLAN: [u16; 3] = [4789, 4790, LINUX_VXLAN];
pub const LINUX_VXLAN: u16 = 8472;
pub const GENEVE: u16 = 6081;
/// WireGuard, and IPsec through NAT.
pub const ENCRYPTED: [u16; 2] = [51820, 4500];

/// Those whose inner packets can be read.
pub fn in_clear() -> impl Iterator<Item = u16> {
    VXLAN.into_iter().chain([GENEVE])
}
