//! `probe serve`: one port, TCP and UDP.
//!
//! It answers only on TCP, where the handshake has verified the caller's address.

mod control;
mod datagrams;
mod halo;
mod mesh;
mod session;
mod streams;
mod third_party;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use dropsleuth_linux::watch::WatchOptions;
use rustix::net::{Shutdown, SocketType, sockopt};

use self::session::Sessions;
use crate::limits::MOST_CONNECTIONS;
use crate::wire::{Opening, Purpose, Rejection, Reply, VERSION};
use crate::{Key, net};

const BACKLOG: i32 = 4096;
const RECEIVE_BUFFER: usize = 16 << 20;
/// Threads kept waiting for a connection, so that `crr` does not measure starting one.
const SPARE_THREADS: usize = 32;
const TIME_TO_OPEN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default)]
pub struct ServerOptions {
    /// Without it, nobody is told the host's findings, and nothing is sent to third parties.
    pub key: Option<Key>,
    /// What to watch besides its own namespace while a trusted caller's run lasts.
    pub watch: WatchOptions,
}

/// Serves until it is dropped.
pub struct Server(Arc<Shared>);

struct Shared {
    options: ServerOptions,
    address: SocketAddr,
    listener: TcpListener,
    udp: UdpSocket,
    sessions: Sessions,
    stopped: AtomicBool,
    threads: AtomicUsize,
    idle_threads: AtomicUsize,
}

impl Server {
    /// Port 0 takes any free one.
    pub fn start(address: SocketAddr, options: ServerOptions) -> Result<Self> {
        let (listener, udp) =
            bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let server = Self(Arc::new(Shared {
            options,
            address: listener.local_addr()?,
            listener,
            udp,
            sessions: Sessions::default(),
            stopped: AtomicBool::new(false),
            threads: AtomicUsize::new(0),
            idle_threads: AtomicUsize::new(0),
        }));
        let shared = server.0.clone();
        thread::Builder::new().spawn(move || datagrams::count(&shared))?;
        add_thread(&server.0)?;
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.stopped.store(true, SeqCst);
        // This wakes the threads that wait in these sockets.
        let _ = rustix::net::shutdown(&self.0.listener, Shutdown::Both);
        let _ = rustix::net::shutdown(&self.0.udp, Shutdown::Both);
    }
}

fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let bound = |address: SocketAddr, kind| -> io::Result<_> {
        let socket = net::socket(address, kind)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        rustix::net::bind(&socket, &address)?;
        Ok(socket)
    };
    let stream = TcpStream::from(bound(address, SocketType::STREAM)?);
    // Accepted connections inherit these settings.
    net::prepare(&stream)?;
    rustix::net::listen(&stream, BACKLOG)?;
    let listener = TcpListener::from(rustix::fd::OwnedFd::from(stream));
    let udp = UdpSocket::from(bound(listener.local_addr()?, SocketType::DGRAM)?);
    sockopt::set_socket_recv_buffer_size_force(&udp, RECEIVE_BUFFER)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&udp, RECEIVE_BUFFER))?;
    Ok((listener, udp))
}

fn add_thread(shared: &Arc<Shared>) -> io::Result<()> {
    let count = |up: bool| {
        for counter in [&shared.threads, &shared.idle_threads] {
            counter.fetch_add(if up { 1 } else { usize::MAX }, SeqCst);
        }
    };
    count(true);
    let own = shared.clone();
    let spawned = thread::Builder::new().spawn(move || {
        take_connections(&own);
        own.threads.fetch_sub(1, SeqCst);
    });
    spawned.map(drop).inspect_err(|_| count(false))
}

/// Each thread serves the connection that it accepted, and sees to it that another is waiting.
fn take_connections(shared: &Arc<Shared>) {
    while !shared.stopped.load(Relaxed) {
        let stream = match shared.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(_) => {
                thread::sleep(Duration::from_millis(10));
                continue;
            }
        };
        let is_last = shared.idle_threads.fetch_sub(1, SeqCst) == 1;
        let has_room =
            || shared.threads.load(SeqCst) < MOST_CONNECTIONS && add_thread(shared).is_ok();
        if !is_last || has_room() {
            // Whatever goes wrong concerns this connection alone.
            let _ = serve(shared, stream);
        }
        let rejoin = |idle| (idle < SPARE_THREADS).then_some(idle + 1);
        if shared.idle_threads.fetch_update(SeqCst, SeqCst, rejoin).is_err() {
            return;
        }
    }
}

fn serve(shared: &Shared, stream: TcpStream) -> Result<()> {
    let (mut bytes, too_slow) = ([0; Opening::LENGTH], net::after(TIME_TO_OPEN));
    net::receive(&stream, &mut bytes, &too_slow)?;
    match Opening::parse(&bytes) {
        Ok(Opening { purpose: Purpose::Control, .. }) => control::serve(shared, &stream, &too_slow),
        Ok(Opening { session, purpose }) => {
            let session = shared.sessions.find(session).context("no such session")?;
            streams::serve(shared, &session, purpose, stream)
        }
        Err(Rejection::OtherVersion(theirs)) => {
            let why = format!(
                "it speaks protocol version {VERSION}, not {theirs}; upgrade the older end"
            );
            Ok(net::send_frame(&stream, &Reply::Refused(why), &too_slow)?)
        }
        Err(Rejection::Garbage) => Ok(()),
    }
}
