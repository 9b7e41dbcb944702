use dropsleuth_linux::collect::{Collector, Depth};
use dropsleuth_linux::netns::NetnsHandle;
use rustix::process::Uid;

use crate::support::{Netns, eventually};

const WAIT: &str = "import sys; print('here'); sys.stdin.read()";

#[test]
fn a_bad_namespace_is_named_in_the_error() {
    for spec in ["no-such-namespace", "", "4194305", "/dev/null", "/proc/self/ns/uts"] {
        let error = format!("{:#}", Collector::new(&[spec.into()]).unwrap_err());
        assert!(error.contains(&format!("{spec:?}")), "{error}");
    }
}

#[test]
fn any_user_can_read_the_own_namespace() {
    let own = NetnsHandle::current().unwrap().id();
    let mut collector = Collector::new(&[]).unwrap();
    let snapshot = collector.snapshot(Depth::Full);
    let namespace = snapshot.namespaces.iter().find(|namespace| namespace.id == own).unwrap();
    assert_eq!(namespace.devices[0].kind.as_deref(), Some("loopback"));
    assert!(namespace.protocols.get("TcpExtListenDrops").is_some());
    assert_eq!(collector.host().cpus, Some(snapshot.softnet.len() as u32));
    assert!(snapshot.levels.get("udp_mem_pages").is_some());
}

#[test]
fn a_namespace_is_followed_from_name_to_process() {
    let mut collector = Collector::new(&[]).unwrap();
    collector.snapshot(Depth::Full);
    let Some(netns) = Netns::new() else { return };
    assert_eq!(netns.within(&collector.snapshot(Depth::Tick)).name.as_ref(), Some(&netns.name));

    let (inside, _) = netns.python(WAIT);
    assert_eq!(NetnsHandle::open(&inside.pid().to_string()).unwrap().id(), netns.id);
    netns.delete_name();
    let snapshot = collector.snapshot(Depth::Tick);
    let namespace = netns.within(&snapshot);
    assert_eq!((&namespace.name, namespace.is_host), (&None, false));
    assert_eq!(namespace.process.as_ref().unwrap().pid, inside.pid());
    assert_eq!(NetnsHandle::open(namespace.path.as_ref().unwrap()).unwrap().id(), netns.id);
}

#[test]
fn a_namespace_that_only_a_descriptor_holds_is_found() {
    let Some(netns) = Netns::new() else { return };
    let _held = NetnsHandle::open(&netns.name).unwrap();
    netns.delete_name();
    let snapshot = Collector::new(&[]).unwrap().snapshot(Depth::Full);
    assert_eq!(netns.within(&snapshot).devices[0].name, "lo");
}

#[test]
fn watching_keeps_no_namespace_alive() {
    let (Some(doomed), Some(witness)) = (Netns::new(), Netns::new()) else { return };
    doomed.sh(&format!("ip link add a0 type veth peer name far netns {}", witness.name));
    let mut collector = doomed.collector();
    collector.snapshot(Depth::Full);
    doomed.delete_name();
    eventually("its veth goes", || !witness.sh("ip link").contains("far"));
    let snapshot = collector.snapshot(Depth::Tick);
    assert!(snapshot.unchecked.iter().any(|gap| gap.what.contains(&doomed.name)), "{snapshot:?}");
}

#[test]
fn without_root_other_namespaces_are_read_through_their_processes() {
    let (Some(inhabited), Some(empty)) = (Netns::new(), Netns::new()) else { return };
    inhabited.sh("ip link add marker type veth peer name b0");
    let (inside, _) = inhabited.python(&format!(
        "import socket; s = socket.socket(type=2); s.bind(('127.0.0.1', 53)); \
         s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1); {WAIT}"
    ));
    inhabited.send("127.0.0.1:53", 20);
    let as_nobody = |specs: Vec<String>| {
        let read = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            Collector::new(&specs).unwrap().snapshot(Depth::Full)
        });
        read.join().unwrap()
    };

    let snapshot = as_nobody(Vec::new());
    let mut marked =
        snapshot.namespaces.iter().filter(|n| n.devices.iter().any(|d| d.name == "marker"));
    let namespace = marked.next().unwrap();
    assert!(marked.next().is_none());
    assert_eq!(namespace.process.as_ref().unwrap().pid, inside.pid());
    assert!(namespace.sockets[0].drops > Some(0));
    assert_eq!(namespace.sockets[0].drops, namespace.protocols.get("UdpRcvbufErrors"));
    assert!(
        snapshot
            .unchecked
            .iter()
            .all(|gap| gap.needs.contains("root") || gap.needs.contains("modprobe"))
    );

    let snapshot = as_nobody(vec![empty.name.clone()]);
    assert_eq!(snapshot.namespaces, []);
    let gap = snapshot.unchecked.iter().find(|gap| gap.what.contains(&empty.name)).unwrap();
    assert!(gap.needs.contains("sudo"), "{gap:?}");
}
