//! Which local user is at the other end of a TCP connection.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;

use dropsleuth_core::parse::procfs;

/// The user whose socket at `from` is connected to `to`, if that is open in this namespace.
pub fn user(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let owner = |line: String| {
        let socket = procfs::tcp_connection_line(&line, "/proc/net/tcp")?;
        // The kernel lists a socket that its process has closed as root's.
        socket.inode?;
        (plain(socket.local?) == plain(from) && plain(socket.remote?) == plain(to)).then_some(())?;
        line.split_ascii_whitespace().nth(7)?.parse().ok()
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).find_map(owner)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn only_an_open_socket_has_a_user() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let to = listener.local_addr().unwrap();
        let client = TcpStream::connect(to).unwrap();
        let (_accepted, from) = listener.accept().unwrap();
        assert_eq!(super::user(from, to), Some(rustix::process::geteuid().as_raw()));
        drop(client);
        assert_eq!(super::user(from, to), None);
    }
}
