import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.*;

/**
 * Loads each sidecar as Alfresco does, and prints it as JSON, or null if Java refuses it. A line of
 * input is x for XML or p for the plain form, then the bytes in Base64.
 */
public class LoadSidecars {
    public static void main(String[] arguments) throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII));
        for (String line; (line = input.readLine()) != null; ) {
            var properties = new Properties();
            var bytes = new ByteArrayInputStream(Base64.getDecoder().decode(line.substring(1)));
            try {
                if (line.startsWith("x")) {
                    properties.loadFromXML(bytes);
                } else {
                    properties.load(bytes);
                }
            } catch (IOException | RuntimeException | InternalError refusal) {
                System.out.println("null");
                continue;
            }
            var entries = new StringJoiner(",", "{", "}");
            for (String key : properties.stringPropertyNames()) {
                entries.add(quoted(key) + ":" + quoted(properties.getProperty(key)));
            }
            System.out.println(entries);
        }
    }

    private static String quoted(String text) {
        var json = new StringBuilder("\"");
        text.chars().forEach(unit -> json.append(String.format("\\u%04x", unit)));
        return json.append('"').toString();
    }
}
