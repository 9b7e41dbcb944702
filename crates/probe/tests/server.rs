//! What a server refuses to do, on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use dropsleuth_probe::Key;
use dropsleuth_probe::client::{Session, transactions};
use dropsleuth_probe::server::{Server, ServerOptions};
use dropsleuth_probe::wire::*;
use hmac::{Hmac, Mac};

const TOKEN: &str = "token";

fn server() -> Server {
    let options = ServerOptions { key: Some(Key::new(TOKEN)), ..ServerOptions::default() };
    Server::start(([127, 0, 0, 1], 0).into(), options).unwrap()
}

fn read_reply(control: &mut TcpStream) -> Reply {
    let mut length = [0; 4];
    control.read_exact(&mut length).unwrap();
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    control.read_exact(&mut body).unwrap();
    parse_frame(&body).unwrap()
}

fn ask(control: &mut TcpStream, request: &Request) -> Reply {
    control.write_all(&encode_frame(request).unwrap()).unwrap();
    read_reply(control)
}

/// Opens a session by hand, which also pins the protocol.
fn open(server: &Server, token: &str, millis: u64) -> (TcpStream, Reply) {
    let mut control = TcpStream::connect(server.address()).unwrap();
    control.write_all(&Opening { session: 0, purpose: Purpose::Control }.encode()).unwrap();
    let Reply::Challenge(challenge) = read_reply(&mut control) else { panic!("no challenge") };
    let digest = Hmac::<sha2::Sha256>::new_from_slice(token.as_bytes())
        .unwrap()
        .chain_update("dropsleuth probe");
    let proof = digest
        .chain_update([1, 0, challenge].map(u64::to_be_bytes).concat())
        .finalize()
        .into_bytes();
    let reply =
        ask(&mut control, &Request::Open { proof: Some(proof.into()), millis, watch: None });
    (control, reply)
}

fn mesh_order(address: SocketAddr) -> Request {
    Request::Mesh(MeshOrder {
        own: 0,
        targets: vec![Target { index: 1, address, session: 7 }],
        rate: 100,
    })
}

fn got_nothing(socket: &UdpSocket) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.recv(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn garbage_does_no_harm_and_no_datagram_is_answered() {
    let server = server();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let _silent = TcpStream::connect(server.address()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let valid = Opening { session: 0, purpose: Purpose::Control }.encode();
        let mut bytes = valid[..round % (valid.len() + 1)].to_vec();
        bytes.extend((0..random.usize(..2000)).map(|_| random.u8(..)));
        udp.send_to(&bytes, server.address()).unwrap();
        let _ = TcpStream::connect(server.address()).unwrap().write_all(&bytes);
    }
    let session = Session::open(server.address(), None, Duration::from_secs(1), None).unwrap();
    let options = transactions::Options { reconnect: false, streams: 2, size: 1, rate: Some(100) };
    let (result, _) = transactions::run(session, options, &|| false).unwrap();
    assert!(result.transactions > 0 && result.failed == 0);
    assert!(got_nothing(&udp));
}

#[test]
fn a_caller_without_the_token_cannot_make_it_contact_anyone() {
    let (server, bystander) = (server(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (mut control, opened) = open(&server, "wrong", 100);
    assert!(matches!(opened, Reply::Opened { trust: Trust::WrongToken, .. }));
    assert!(matches!(
        ask(&mut control, &mesh_order(bystander.local_addr().unwrap())),
        Reply::Refused(_)
    ));
    bystander.set_nonblocking(true).unwrap();
    assert!(bystander.accept().is_err());
}

#[test]
fn a_target_that_does_not_confirm_gets_only_the_question() {
    let (server, bystander) = (server(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = bystander.local_addr().unwrap();
    let udp = UdpSocket::bind(address).unwrap();
    let echo = std::thread::spawn(move || {
        let (mut stream, _) = bystander.accept().unwrap();
        let mut question = [0; Opening::LENGTH];
        stream.read_exact(&mut question).unwrap();
        stream.write_all(&question).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap()
    });
    let (mut control, opened) = open(&server, TOKEN, 100);
    assert!(matches!(opened, Reply::Opened { trust: Trust::Trusted, .. }));
    let Reply::Meshed(sent) = ask(&mut control, &mesh_order(address)) else { panic!("no result") };
    assert!(matches!(
        sent[..],
        [Sent { unconfirmed: Some(Unconfirmed::Failed(_)), bursts: 0, .. }]
    ));
    assert_eq!(echo.join().unwrap(), 0);
    assert!(got_nothing(&udp));
}

#[test]
fn time_and_sessions_are_bounded_and_token_holders_still_get_in() {
    let server = server();
    assert!(matches!(open(&server, TOKEN, u64::MAX).1, Reply::Refused(_)));
    let crowd: Vec<_> = (0..60).map(|_| open(&server, "wrong", 1000)).collect();
    assert_eq!(crowd.iter().filter(|(_, reply)| matches!(reply, Reply::Opened { .. })).count(), 48);
    assert!(matches!(open(&server, TOKEN, 1000).1, Reply::Opened { .. }));
}
