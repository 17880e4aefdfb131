import { SunMoon } from "lucide-preact";
import { toggleTheme } from "../preferences";
import { IconButton } from "./Button";

export function ThemeButton() {
  return <IconButton icon={SunMoon} label="Switch light and dark" onClick={toggleTheme} />;
}
