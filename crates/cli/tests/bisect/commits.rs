//! Ranking the commits of a small tree that is laid out like the kernel's.

use std::fs;

use super::*;

const UDP: &str = "static int has_room(struct sock *sk, int size)
{
\treturn sk->used <= sk->limit;
}

int __udp_enqueue_schedule_skb(struct sock *sk,
\t\t\t       struct sk_buff *skb)
{
\t/* Is there room? */
\tif (!has_room(sk, skb->len))
\t\tgoto drop;
\treturn 0;
drop:
\tcount(1);
\tcount(2);
\tcount(3);
\tcount(4);
\treturn -ENOMEM;
}

int udp_bind(struct sock *sk)
{
\treturn 7;
}
";

#[test]
fn commits_are_ranked_by_their_distance_from_the_drop() {
    let repo = tempfile::tempdir().unwrap();
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@localhost"]).args(arguments);
        Outcome::of(git.current_dir(&repo).env("GIT_CONFIG_GLOBAL", "/dev/null")).expect_status(0);
    };
    let commit = |subject: &str, file: &str, from: &str, to: &str| {
        let path = repo.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default().replacen(from, to, 1))
            .unwrap();
        git(&["add", "."]);
        git(&["commit", "-m", subject]);
    };
    git(&["init"]);
    commit("start", "net/ipv4/udp.c", "", UDP);
    git(&["tag", "good"]);
    commit("far away", "fs/inode.c", "", "int a;\n");
    commit("a helper", "net/ipv4/udp.c", "<= sk->limit", "+ size <= sk->limit");
    commit("after a label", "net/ipv4/udp.c", "-ENOMEM", "-ENOBUFS");
    commit("same folder", "net/ipv4/tcp.c", "", "int b;\n");
    commit("same file", "net/ipv4/udp.c", "return 7", "return 8");
    commit("a comment", "net/ipv4/udp.c", "there room", "there any room");

    let rank = |line: &str| {
        Outcome::of(command(["bisect", "commits", "--repo"]).arg(repo.path()).args(line.split(' ')))
    };
    let result = rank("good..HEAD --cause udp-rcvbuf-overflow --json").expect_status(0).json();
    let subjects: Vec<_> =
        result["commits"].as_array().unwrap().iter().map(|it| &it["subject"]).collect();
    assert_eq!(subjects, ["after a label", "a helper", "a comment", "same file", "same folder"]);
    assert_eq!(result["commits_in_range"], 6);
    rank("HEAD..good --function udp_bind").expect_refusal("the good revision comes first");
    rank("v9..HEAD --function udp_bind").expect_refusal("no revision \"v9\"");
    rank("good..HEAD --function tun_net_xmit").expect_refusal("does not define tun_net_xmit");
}
