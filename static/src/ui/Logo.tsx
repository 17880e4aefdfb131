export function Logo() {
  return <img src="assets/icon.svg" alt="" width={22} height={22} />;
}
