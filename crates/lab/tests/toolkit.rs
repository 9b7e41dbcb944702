//! The lab's building blocks, against the running kernel.

use anyhow::Result;
use dropsleuth_lab::{Family, Link, Netns, Owner, needs_root, traffic};
use dropsleuth_linux::netns;

#[test]
fn a_fresh_link_delivers_every_datagram() -> Result<()> {
    needs_root!(Ok(()));
    for family in [Family::V4, Family::V6] {
        let (client, server) = (Netns::new("client")?, Netns::new("server")?);
        let link = Link::new(family, 1, (&client, "eth0"), (&server, "eth0"))?;
        let owner = Owner::of(&server, traffic::listen_udp(&server, link.far.at(9000))?)?;
        traffic::send_udp(&client, link.far.at(9000), 3000, 64)?;
        assert_eq!(traffic::drain(owner.borrow_file()?)?, 3000);
    }
    Ok(())
}

#[test]
fn a_namespace_goes_with_its_last_clone() -> Result<()> {
    needs_root!(Ok(()));
    let first = Netns::new("brief")?;
    let (name, second) = (first.name().to_owned(), first.clone());
    drop(first);
    assert!(netns::names().contains(&name));
    drop(second);
    assert!(!netns::names().contains(&name));
    Ok(())
}
