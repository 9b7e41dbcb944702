use proptest::proptest;

use super::*;

#[test]
fn mib_lines_keep_counters_and_leave_out_levels() {
    let parsed = mib_lines("Tcp: MaxConn CurrEstab InErrs\r", "Tcp: -1 7 3\r");
    assert_eq!(parsed, Some(("Tcp", vec![("InErrs", 3)])));
}

#[test]
fn mib_lines_that_do_not_belong_together_are_refused() {
    for (header, values) in [
        ("Udp: NoPorts InErrors", "Udp: 1"),
        ("Udp: NoPorts", "Udp: 1 2"),
        ("Udp: NoPorts", "UdpLite: 1"),
        ("Udp: 1 2", "Udp: 3 4"),
    ] {
        assert_eq!(mib_lines(header, values), None, "{header} / {values}");
    }
}

#[test]
fn snmp6_and_sockstat() {
    assert_eq!(snmp6_line("Udp6NoPorts     \t12"), Some(("Udp6NoPorts", 12)));
    assert_eq!(snmp6_line("Udp6NoPorts 12 0.0"), None);
    assert_eq!(sockstat_line("UDP: inuse 2 mem 9"), Some(("UDP", vec![("inuse", 2), ("mem", 9)])));
    assert_eq!(sockstat_line("Udp: 1 2"), None);
}

#[test]
fn softnet_takes_the_cpu_from_its_column_where_there_is_one() {
    let old = format!("000000ff 00000010 00000002 {}00000003", "00000000 ".repeat(7));
    let row = softnet_line(&old, 1, "").unwrap();
    assert_eq!(row.cpu, 1);
    assert_eq!((row.stats.get("dropped"), row.stats.get("flow_limit")), (Some(16), Some(3)));
    assert_eq!(softnet_line(&format!("{old} 00000000 0000000a"), 1, "").unwrap().cpu, 10);
    assert_eq!(softnet_line("1 2 3 4 5 6 7 8 9 10 11", 0, ""), None);
}

#[test]
fn stat_tables_sum_all_but_the_entries() {
    let text = "entries clashres drop\n00000010 00000001 0000000a\n00000010 00000002 00000001\n";
    let table = StatTable::from_text(text).unwrap();
    assert_eq!(table.get("entries"), Some(16));
    let stats = table.conntrack_stats("");
    assert_eq!(stats.iter().collect::<Vec<_>>(), [("clash_resolve", 3), ("drop", 11)]);
    assert_eq!(StatTable::from_header("entries drop").unwrap().get("drop"), None);
}

#[test]
fn dev_lines_need_no_space_after_the_name() {
    let (name, stats) = dev_line("  eth0:1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16", "").unwrap();
    assert_eq!(
        (name, stats.get("rx_dropped"), stats.get("tx_dropped")),
        ("eth0", Some(4), Some(12))
    );
}

#[test]
#[cfg(target_endian = "little")]
fn socket_lines() {
    let udp = " 7: 0100007F:0035 00000000:0000 07 00000000:00000900 00:00000000 00000000 0 0 \
               4711 2 0000000000000000 -2";
    let socket = udp_line(udp, "").unwrap();
    assert_eq!((socket.local, socket.remote), ("127.0.0.1:53".parse().ok(), None));
    assert_eq!((socket.queued, socket.inode), (Some(2304), Some(4711)));
    assert_eq!(socket.drops, Some(u64::from(u32::MAX) - 1));
    assert_eq!(tcp_listener_line(udp, ""), None);

    let tcp = "0: 00000000000000000000000001000000:0050 00000000000000000000000000000000:0000 0A \
               00000000:00000003 00:00000000 00000000 0 0 99 1 0000000000000000 100 0 0 10 0";
    let socket = tcp_listener_line(tcp, "").unwrap();
    assert_eq!((socket.local, socket.queued), ("[::1]:80".parse().ok(), Some(3)));
    assert_eq!(udp_line(tcp, ""), None);
}

proptest! {
    #[test]
    fn no_line_panics(line in "([0-9A-Fé:-]{0,12} ){0,17}") {
        mib_lines(&line, &line);
        snmp6_line(&line);
        softnet_line(&line, 0, "");
        sockstat_line(&line);
        StatTable::from_text(&format!("entries drop\n{line}"));
        dev_line(&line, "");
        udp_line(&line, "");
        tcp_listener_line(&line, "");
        socket_address(&line);
    }
}
