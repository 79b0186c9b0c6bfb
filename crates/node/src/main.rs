fn main() -> std::process::ExitCode {
    hostel_node::main()
}
