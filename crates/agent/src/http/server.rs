//! A read-only HTTP/1 server: one request a connection, each on a thread, bounded in number and time.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use ureq::http::StatusCode;

use super::Tls;
use crate::locking::lock;

const MOST_CONNECTIONS: usize = 64;
const LARGEST_HEAD: usize = 16 << 10;
const TIME_TO_ASK: Duration = Duration::from_secs(5);
const TIME_TO_LISTEN: Duration = Duration::from_secs(30);
const TIME_TO_LEAVE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Ends {
    pub peer: SocketAddr,
    pub local: SocketAddr,
}

pub struct Request {
    pub ends: Ends,
    pub path: String,
    query: Vec<(String, String)>,
    headers: Vec<(String, Vec<u8>)>,
}

impl Request {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(str::from_utf8(value).unwrap_or_default())
    }
}

pub struct Response {
    pub status: StatusCode,
    pub headers: Vec<(&'static str, &'static str)>,
    pub body: Vec<u8>,
}

impl Response {
    pub fn ok(kind: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self { status: StatusCode::OK, headers: vec![("Content-Type", kind)], body: body.into() }
    }

    pub fn refusal(status: StatusCode, reason: impl std::fmt::Display) -> Self {
        Self { status, ..Self::ok("text/plain; charset=utf-8", format!("{reason}\n")) }
    }

    pub fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.headers.push((name, value));
        self
    }
}

pub struct Server {
    listener: TcpListener,
    tls: Option<Arc<ServerConfig>>,
}

/// Connections that have not asked yet, oldest first.
type Silent = Mutex<VecDeque<Arc<TcpStream>>>;

impl Server {
    pub fn bind(address: SocketAddr, tls: Option<&Tls>, warn: fn(&str)) -> Result<Self> {
        let tls = tls.map(super::tls::server_config).transpose()?;
        let listener = match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                warn(&format!(
                    "this host has no address {} yet; serving once it has",
                    address.ip()
                ));
                bind_ahead(address)
            }
            bound => bound,
        };
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { listener, tls })
    }

    pub fn url(&self) -> io::Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.listener.local_addr()?))
    }

    /// Never returns.
    pub fn serve(self, answer: impl Fn(&Request) -> Response + Send + Sync + 'static) {
        // Each connection's thread holds one reference, so these are counted too.
        let shared = Arc::new((answer, Silent::default()));
        loop {
            let Ok((stream, peer)) = self.listener.accept() else {
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            if Arc::strong_count(&shared) > MOST_CONNECTIONS {
                // Silent connections must not lock out a scraper, so the oldest makes room.
                let Some(oldest) = lock(&shared.1).pop_front() else { continue };
                let _ = oldest.shutdown(Shutdown::Both);
            }
            let stream = Arc::new(stream);
            lock(&shared.1).push_back(stream.clone());
            let (shared, tls) = (shared.clone(), self.tls.clone());
            let _ = thread::Builder::new().name("http".into()).spawn(move || {
                let (answer, silent) = &*shared;
                let heard = || lock(silent).retain(|it| !Arc::ptr_eq(it, &stream));
                let _ = attend(&stream, peer, tls, |request| {
                    heard();
                    answer(request)
                });
                heard();
            });
        }
    }
}

/// Listens on an address that DHCP, a VPN or a failover has yet to bring up.
fn bind_ahead(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    // It holds for IPv6 too.
    net::sockopt::set_ip_freebind(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 2 * MOST_CONNECTIONS as i32)?;
    Ok(socket.into())
}

/// A connection whose reads and writes all end by one deadline, however slowly the bytes come.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: &'a std::cell::Cell<Instant>,
}

impl Timed<'_> {
    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.get().checked_duration_since(Instant::now());
        left.map(Some).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.left()?)?;
        self.stream.read(bytes)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.left()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn attend(
    stream: &TcpStream,
    peer: SocketAddr,
    tls: Option<Arc<ServerConfig>>,
    answer: impl Fn(&Request) -> Response,
) -> Result<()> {
    stream.set_nodelay(true)?;
    let ends = Ends { peer, local: stream.local_addr()? };
    let deadline = std::cell::Cell::new(Instant::now() + TIME_TO_ASK);
    let timed = || Timed { stream, deadline: &deadline };
    let answer = |request: &Request| {
        let response = answer(request);
        deadline.set(Instant::now() + TIME_TO_LISTEN);
        response
    };
    match tls {
        None => exchange(&mut timed(), ends, answer)?,
        Some(_) if !begins_handshake(stream)? => exchange(&mut timed(), ends, |_| {
            Response::refusal(StatusCode::BAD_REQUEST, "this agent speaks only https")
        })?,
        Some(config) => {
            let mut secure = StreamOwned::new(ServerConnection::new(config)?, timed());
            exchange(&mut secure, ends, answer)?;
            secure.conn.send_close_notify();
            secure.flush()?;
        }
    }
    // Closing with unread bytes sends a reset, which can overtake the answer.
    stream.shutdown(Shutdown::Write)?;
    deadline.set(Instant::now() + TIME_TO_LEAVE);
    io::copy(&mut timed(), &mut io::sink())?;
    Ok(())
}

fn begins_handshake(stream: &TcpStream) -> io::Result<bool> {
    const HANDSHAKE_RECORD: u8 = 22;
    let mut first = [0];
    stream.set_read_timeout(Some(TIME_TO_ASK))?;
    stream.peek(&mut first)?;
    Ok(first == [HANDSHAKE_RECORD])
}

fn exchange(
    stream: &mut (impl Read + Write),
    ends: Ends,
    answer: impl Fn(&Request) -> Response,
) -> io::Result<()> {
    let (mut head, mut length) = (vec![0; LARGEST_HEAD], 0);
    let (response, wants_body) = loop {
        match stream.read(&mut head[length..])? {
            0 => return Ok(()),
            read => length += read,
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        let response = match parsed.parse(&head[..length]) {
            Ok(httparse::Status::Partial) if length < LARGEST_HEAD => continue,
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                Response::refusal(
                    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                    "the request is too long",
                )
            }
            Err(error) => Response::refusal(StatusCode::BAD_REQUEST, error),
            Ok(_) if matches!(parsed.method, Some("GET" | "HEAD")) => {
                answer(&request(&parsed, ends))
            }
            Ok(_) => Response::refusal(StatusCode::METHOD_NOT_ALLOWED, "the agent is read-only")
                .with("Allow", "GET, HEAD"),
        };
        break (response, parsed.method != Some("HEAD"));
    };
    let mut out = Vec::new();
    write!(out, "HTTP/1.1 {}\r\nContent-Length: {}\r\n", response.status, response.body.len())?;
    for (name, value) in response.headers {
        write!(out, "{name}: {value}\r\n")?;
    }
    out.extend(
        b"Connection: close\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\r\n",
    );
    out.extend(if wants_body { &response.body[..] } else { &[] });
    stream.write_all(&out)?;
    stream.flush()
}

fn request(parsed: &httparse::Request, ends: Ends) -> Request {
    let target = parsed.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Request {
        ends,
        path: path.to_owned(),
        query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
        headers: parsed.headers.iter().map(|it| (it.name.to_owned(), it.value.to_vec())).collect(),
    }
}
