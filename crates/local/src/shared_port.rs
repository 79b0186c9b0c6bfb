//! A socket on the port of an API server, which may be ending or starting beside it.
//!
//! The kernel keeps the sockets of a shared port in the order in which they were opened, and a
//! filter chooses among them. Users go to the first: the API server until it has ended, and then
//! the waker until it closes. So no connection is refused, or reaches a server that is not ready.

use std::{io, net::SocketAddr};

use hostel_control_plane::WAKER_SOURCE;
use nix::{
    libc::{
        BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SKF_NET_OFF, sock_filter,
        sock_fprog,
    },
    sys::socket::{setsockopt, sockopt::AttachReusePortCbpf},
};
use tokio::net::{TcpListener, TcpSocket};

/// In the header of an IPv4 packet.
const SOURCE_ADDRESS: i32 = 12;
const BACKLOG: u32 = 1024;

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    let listener = socket.listen(BACKLOG)?;
    let instruction = |code: u32, k, skipped_if_false| sock_filter {
        code: code as u16,
        jt: 0,
        jf: skipped_if_false,
        k,
    };
    let mut program = [
        instruction(
            BPF_LD | BPF_W | BPF_ABS,
            (SKF_NET_OFF + SOURCE_ADDRESS).cast_unsigned(),
            0,
        ),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, WAKER_SOURCE.to_bits(), 1),
        instruction(BPF_RET | BPF_K, 1, 0),
        instruction(BPF_RET | BPF_K, 0, 0),
    ];
    let program = sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    setsockopt(&listener, AttachReusePortCbpf, &program)?;
    Ok(listener)
}
