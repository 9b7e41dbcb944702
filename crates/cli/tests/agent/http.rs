//! The server's guards, the client's, the metrics and the notifications.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use dropsleuth_lab::needs_root;
use serde_json::Value;

use crate::running::{Agent, Scene};
use crate::support::{Outcome, command, dropsleuth};

/// A server that gives these answers in turn. The receiver gets each request's head and body.
fn mock(answers: Vec<String>) -> (String, Receiver<(String, Vec<u8>)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (sender, receiver)) =
        (format!("http://{}", listener.local_addr().unwrap()), channel());
    std::thread::spawn(move || {
        for answer in answers {
            let (mut stream, mut head) =
                (BufReader::new(listener.accept().unwrap().0), String::new());
            while stream.read_line(&mut head).unwrap() > 2 {}
            let head = head.to_lowercase();
            let length =
                head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            stream.read_exact(&mut body).unwrap();
            write!(
                stream.get_mut(),
                "HTTP/1.1 {answer}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
            )
            .unwrap();
            let _ = sender.send((head, body));
        }
    });
    (url, receiver)
}

#[test]
fn metrics_are_exact_and_pass_promtool() {
    needs_root!();
    let scene = Scene::new("a\\b");
    let agent = Agent::start(&mut scene.command());
    let truth = scene.burst() as f64;
    agent.catch_up();
    assert_eq!(agent.metric("lost_packets_total"), truth);
    assert_eq!(agent.metric("place_lost_packets_total{cause=\"udp-rcvbuf-overflow\""), truth);
    assert_eq!(agent.metric("packets_total{direction=\"receive\"}"), 500.0);
    let page = scene.state.path().join("metrics");
    fs::write(&page, agent.get("/metrics")).unwrap();
    let mut promtool = Command::new("promtool");
    Outcome::of(promtool.args(["check", "metrics"]).stdin(fs::File::open(page).unwrap()))
        .expect_status(0);
}

#[test]
fn the_server_is_read_only_and_outlasts_bad_and_silent_clients() {
    needs_root!();
    let scene = Scene::new("eth0");
    let agent = Agent::start(&mut scene.command());
    let mut silent: Vec<_> = (0..100).map(|_| agent.connect()).collect();
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(20_000));
    let requests = [
        ("GET /metrics HTTP/1.0\r\n\r\n", 200),
        ("POST /metrics HTTP/1.1\r\n\r\n", 405),
        ("GET /../baselines-v1.json HTTP/1.1\r\n\r\n", 404),
        ("GET /api/v1/report?since=lately HTTP/1.1\r\n\r\n", 400),
        ("GET /api/v1/report?since=9999y HTTP/1.1\r\n\r\n", 200),
        ("GET / HTTP/1.1\r\nHost: rebound.example\r\n\r\n", 403),
        ("\u{1}\u{2}\r\n\r\n", 400),
        (&long, 431),
    ];
    for (request, status) in requests {
        assert_eq!(agent.exchange(request).0, status, "{request:.50}");
    }
    let last = silent.last_mut().unwrap();
    last.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(last.read(&mut [0]).unwrap(), 0, "a silent client is sent away");
}

#[test]
fn other_addresses_need_a_token_and_then_every_request_does() {
    needs_root!();
    let scene = Scene::new("eth0");
    let mut open =
        command(["agent", "--listen", "0.0.0.0:0", "--netns", scene.server.name(), "--state-dir"]);
    open.arg(scene.state.path()).env_remove("DROPSLEUTH_TOKEN");
    scene.server.enter(|| Ok(Outcome::of(&mut open))).unwrap().expect_refusal("needs a token");

    let agent = Agent::start(scene.command().env("DROPSLEUTH_TOKEN", "s3cret"));
    let offers =
        [("Bearer s3cret", 200), ("Basic bWU6czNjcmV0", 200), ("Bearer s3cre", 401), ("", 401)];
    for path in ["/", "/metrics", "/api/v1/report"] {
        for (offer, status) in offers {
            let request = format!("GET {path} HTTP/1.1\r\nAuthorization: {offer}\r\n\r\n");
            assert_eq!(agent.exchange(&request).0, status, "{path} {offer}");
        }
    }
    let ask = |token| {
        Outcome::of(command(["history", "--agent", &agent.url]).env("DROPSLEUTH_TOKEN", token))
    };
    ask("s3cret").expect_status(0);
    ask("wrong").expect_refusal("401");
}

#[test]
fn https_works_for_those_who_trust_the_certificate() {
    needs_root!();
    let scene = Scene::new("eth0");
    let [cert, key] =
        ["cert", "key"].map(|name| scene.state.path().join(name).display().to_string());
    let options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=agent \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let mut openssl = Command::new("openssl");
    Outcome::of(openssl.args(options.split_whitespace()).args(["-out", &cert, "-keyout", &key]))
        .expect_status(0);
    Outcome::of(scene.command().args(["--tls-cert", &cert, "--tls-key", &cert]))
        .expect_refusal("private key");
    let agent = Agent::start(scene.command().args(["--tls-cert", &cert, "--tls-key", &key]));
    dropsleuth(["history", "--agent", &agent.url, "--ca-file", &cert]).expect_status(0);
    dropsleuth(["history", "--agent", &agent.url]).expect_refusal("certificate");
}

#[test]
fn the_token_goes_to_no_proxy_and_follows_no_redirect() {
    let (elsewhere, leaked) = mock(vec!["200 OK".into()]);
    let (url, asked) = mock(vec![format!("302 Found\r\nLocation: {elsewhere}/")]);
    let mut history = command(["history", "--agent", &url]);
    history.env("DROPSLEUTH_TOKEN", "s3cret").env_remove("NO_PROXY").env_remove("no_proxy");
    Outcome::of(history.env("ALL_PROXY", &elsewhere)).expect_refusal("redirect");
    assert!(asked.recv().unwrap().0.contains("authorization: bearer s3cret"));
    assert!(leaked.try_recv().is_err());

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    dropsleuth(["history", "--agent", &address, "--timeout", "200ms"]).expect_refusal("no answer");
}

#[test]
fn an_incident_reaches_a_webhook_that_fails_once_and_alertmanager() {
    needs_root!();
    let scene = Scene::new("eth0");
    let (webhook, hooked) = mock(vec!["503 Busy".into(), "200 OK".into()]);
    let (alertmanager, alerted) = mock(vec!["200 OK".into()]);
    let config = scene.state.path().join("agent.toml");
    fs::write(
        &config,
        format!("[incidents]\nwebhook = '{webhook}/hook'\nalertmanager = '{alertmanager}'"),
    )
    .unwrap();
    let agent = Agent::start(scene.command().arg("--config").arg(config));
    agent.catch_up();
    scene.server.sysctl("net.ipv4.tcp_rmem", "4096 8192 16384").unwrap();
    scene.burst();

    let next = |requests: &Receiver<(String, Vec<u8>)>| {
        let (head, body) = requests.recv_timeout(Duration::from_secs(120)).unwrap();
        (head, serde_json::from_slice::<Value>(&body).unwrap())
    };
    let (refused, (_, message)) = (next(&hooked).1, next(&hooked));
    assert_eq!(refused, message);
    assert_eq!(message["status"], "firing");
    assert_eq!(message["incident"]["cause"], "udp-rcvbuf-overflow");
    assert_eq!(message["incident"]["changes"][0]["setting"], "net.ipv4.tcp_rmem");
    let (head, alerts) = next(&alerted);
    assert!(head.starts_with("post /api/v2/alerts "));
    assert_eq!(alerts[0]["labels"]["netns"], scene.server.name());
    assert!(alerts[0]["endsAt"].as_str() > alerts[0]["startsAt"].as_str());
}
