//! Blocking sockets that never block for good: each call asks `give_up` ten times a second.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire;

pub const SLICE: Duration = Duration::from_millis(100);

pub type GiveUp<'a> = &'a (dyn Fn() -> bool + Sync);

/// Becomes true once `time` has passed.
pub fn after(time: Duration) -> impl Fn() -> bool + Sync + Copy {
    let deadline = Instant::now() + time;
    move || Instant::now() >= deadline
}

/// Returns false if it gave up first.
pub fn sleep_until(due: Instant, give_up: GiveUp) -> bool {
    while !give_up() {
        match due.checked_duration_since(Instant::now()) {
            Some(left) => std::thread::sleep(left.min(SLICE)),
            None => return true,
        }
    }
    false
}

/// Spaces packets evenly. A sender that was held up catches up, but not in a flood.
pub struct Pacer {
    pub due: Instant,
    gap: Duration,
}

impl Pacer {
    pub fn new(per_second: f64) -> Self {
        Self { due: Instant::now(), gap: Duration::from_secs_f64(1.0 / per_second) }
    }

    /// Waits for the next packet's turn. Returns false if it gave up first.
    pub fn wait(&mut self, give_up: GiveUp) -> bool {
        let is_due = sleep_until(self.due, give_up);
        let backlog = (self.gap * 128).clamp(Duration::from_millis(10), Duration::from_secs(1));
        self.due = (self.due + self.gap).max(Instant::now() - backlog);
        is_due
    }
}

/// Runs `work` on a thread for each item, and keeps their order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> io::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let spawn = |item| std::thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads = items.into_iter().map(spawn).collect::<io::Result<Vec<_>>>()?;
        let results = threads.into_iter().map(|thread| thread.join());
        Ok(results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect())
    })
}

pub fn socket(address: SocketAddr, kind: SocketType) -> io::Result<rustix::fd::OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// A socket with a port of its own, for sending to `to`.
pub fn udp_socket(from: Option<IpAddr>, to: SocketAddr) -> io::Result<UdpSocket> {
    let any =
        if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((from.unwrap_or(any), 0))?;
    socket.set_write_timeout(Some(SLICE))?;
    Ok(socket)
}

/// A TCP socket that is not connected yet.
pub fn tcp_socket(from: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::from(socket(to, SocketType::STREAM)?);
    if let Some(from) = from {
        net::bind(&stream, &SocketAddr::new(from, 0))?;
    }
    prepare(&stream)?;
    Ok(stream)
}

pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(SLICE))?;
    stream.set_write_timeout(Some(SLICE))
}

pub fn connect(stream: &TcpStream, to: SocketAddr, give_up: GiveUp) -> io::Result<()> {
    patiently(give_up, || match net::connect(stream, &to) {
        Err(Errno::INPROGRESS | Errno::ALREADY) => Err(Errno::AGAIN),
        Err(Errno::ISCONN) => Ok(()),
        result => result,
    })
}

/// Connects over a lossy path too, by trying anew sooner than the kernel would.
pub fn dial(from: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
    for millis in [300, 300, 400, 400, 500, 500, 600, 2000] {
        let stream = tcp_socket(from, to)?;
        match connect(&stream, to, &after(Duration::from_millis(millis))) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            result => return result.map(|()| stream),
        }
    }
    Err(io::Error::new(ErrorKind::TimedOut, "no answer in 5 s"))
}

/// Makes closing discard what is unsent, so that nothing lingers on a broken path.
pub fn abort_on_close(stream: &TcpStream) {
    let _ = sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

fn patiently<T>(give_up: GiveUp, mut call: impl FnMut() -> Result<T, Errno>) -> io::Result<T> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) if give_up() => return Err(ErrorKind::TimedOut.into()),
            Err(Errno::AGAIN | Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

pub fn send(stream: &TcpStream, bytes: &[u8], give_up: GiveUp) -> io::Result<()> {
    send_with(stream, bytes, SendFlags::empty(), give_up)
}

pub fn send_with(
    stream: &TcpStream,
    mut bytes: &[u8],
    flags: SendFlags,
    give_up: GiveUp,
) -> io::Result<()> {
    loop {
        let sent = patiently(give_up, || net::send(stream, bytes, flags | SendFlags::NOSIGNAL))?;
        bytes = &bytes[sent..];
        if bytes.is_empty() {
            return Ok(());
        } else if give_up() {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

pub fn receive(stream: &TcpStream, mut buffer: &mut [u8], give_up: GiveUp) -> io::Result<()> {
    while !buffer.is_empty() {
        let (got, _) = patiently(give_up, || net::recv(stream, &mut *buffer, RecvFlags::empty()))?;
        buffer = &mut buffer[got..];
        if got == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"));
        } else if !buffer.is_empty() && give_up() {
            return Err(ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}

/// Waits a moment for data, or for the other end to close.
pub fn has_spoken(stream: &TcpStream) -> bool {
    !matches!(net::recv(stream, &mut [0], RecvFlags::PEEK), Err(Errno::AGAIN | Errno::INTR))
}

/// Discards all that comes, without copying it, until the other end closes.
pub fn drain(stream: &TcpStream, give_up: GiveUp) -> io::Result<()> {
    let mut room = vec![0; 1 << 20];
    while patiently(give_up, || net::recv(stream, &mut room[..], RecvFlags::TRUNC))?.1 > 0 {
        if give_up() {
            return Err(ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}

/// In small packets that are never merged, since the path under test may lose all others.
pub fn send_frame(stream: &TcpStream, message: &impl Serialize, give_up: GiveUp) -> io::Result<()> {
    const PIECE: usize = 400;
    let frame = wire::encode_frame(message)?;
    frame.chunks(PIECE).try_for_each(|piece| send_with(stream, piece, SendFlags::EOR, give_up))
}

pub fn receive_frame<T: DeserializeOwned>(
    stream: &TcpStream,
    largest: usize,
    give_up: GiveUp,
) -> io::Result<T> {
    let foreign = || io::Error::new(ErrorKind::InvalidData, "it does not speak the probe protocol");
    let mut length = [0; 4];
    receive(stream, &mut length, give_up)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > largest {
        return Err(foreign());
    }
    let mut body = vec![0; length];
    receive(stream, &mut body, give_up)?;
    wire::parse_frame(&body).map_err(|_| foreign())
}
