fn main() -> std::process::ExitCode {
    hostel::main()
}
